"""The device mesh, and the one table that maps logical axes onto it."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from transformer_jax.errors import UserError
from transformer_jax.utils.settings import Count, Settings

RULES: dict[str, tuple[str, ...]] = {
    "batch": ("data", "fsdp", "expert"),  # the examples of a batch
    "length": ("context",),  # the tokens of a row
    "tokens": ("data", "fsdp", "expert", "context"),  # both of those, as one axis
    "embed": ("fsdp", "context"),  # the model's width, in weights
    "heads": ("tensor",),
    "attending": ("tensor", "context"),  # the heads while they attend, each over its whole row
    "hidden": ("tensor",),  # the inside of the feed-forward layer
    "experts": ("expert", "tensor"),
    "vocabulary": ("tensor",),
}

Axes = tuple[str | None, ...]
AnyMesh = Mesh | AbstractMesh


class MeshConfig(Settings):
    """The `mesh.*` [settings](settings.md#mesh).

    Example:
        sizes = tj.MeshConfig(fsdp=4, tensor=2)
    """

    data: Count | None = None
    """Copies of the model. By default, all the devices that the other axes leave."""
    fsdp: Count | Literal["auto"] = "auto"
    """Splits the batch like `data`, and the weights and optimizer state too. `auto` is 1, unless
    training needs more to fit the devices."""
    tensor: Count = 1
    """Splits the heads, the feed-forward layers or their experts, and the vocabulary."""
    expert: Count = 1
    """Splits the experts of a mixture, and the batch like `data`."""
    context: Count = 1
    """Splits the tokens of each row, and the weights and optimizer state like `fsdp`."""

    def sizes(self, devices: int) -> dict[str, int]:
        """The size of each axis, from the one that communicates least to the busiest."""
        others = {"fsdp": 1 if self.fsdp == "auto" else self.fsdp, "expert": self.expert}
        others |= {"context": self.context, "tensor": self.tensor}
        rest = math.prod(others.values())
        data = self.data or devices // rest
        if data * rest == devices:
            return {"data": data, **others}
        named = {f"mesh.{axis}": size for axis, size in _in_use(others).items()}
        fix = (
            f"mesh.data={devices // rest} would fit."
            if devices % rest == 0
            else f"{' times '.join(named)} can be {divisors(devices)}."
        )
        given = ", ".join(f"{key}={size}" for key, size in named.items())
        raise UserError(
            f"The mesh (mesh.data={self.data or 'auto'}, {given}) does not divide the {devices} "
            f"device(s). {fix}"
        )


def divisors(number: int) -> str:
    """The divisors of a number, for a message."""
    small = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return ", ".join(map(str, sorted({*small, *(number // n for n in small)})))


def make_mesh(config: MeshConfig | None = None, devices: Sequence[Any] | None = None) -> Mesh:
    """Returns a mesh with the axes `data`, `fsdp` and `tensor`.

    It has `expert` and `context` too where they are over 1. The axes are of type Auto, so XLA
    chooses any sharding that the model does not state.

    Args:
        config: The sizes of the axes. By default, `data` has all devices.
        devices: By default, all of JAX's.

    Example:
        mesh = tj.make_mesh(tj.MeshConfig(fsdp=jax.device_count()))
    """
    devices = devices or jax.devices()
    sizes = _in_use((config or MeshConfig()).sizes(len(devices)))
    shape = tuple(sizes.values())
    if devices[0].platform == "tpu":
        grid = _tpu_grid(shape, devices)
    else:  # Devices come host by host, so `tensor`, the busiest axis, stays within a host.
        grid = np.array(devices).reshape(shape)
    return Mesh(grid, tuple(sizes), axis_types=(AxisType.Auto,) * len(sizes))


def _in_use(sizes: Mapping[str, int]) -> dict[str, int]:
    return {axis: n for axis, n in sizes.items() if n > 1 or axis not in ("expert", "context")}


def _tpu_grid(shape: tuple[int, ...], devices: Sequence[Any]) -> np.ndarray:
    """Puts the axes that communicate least, `data` and then `fsdp`, across TPU slices.

    The network between slices is slow.
    """
    slices = len({getattr(device, "slice_index", 0) for device in devices})
    if slices == 1:
        return mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)
    across: list[int] = []
    for size in shape:
        across.append(math.gcd(size, slices // math.prod(across)))
    within = [size // parts for size, parts in zip(shape, across, strict=True)]
    return mesh_utils.create_hybrid_device_mesh(
        within, across, devices, allow_split_physical_axes=True
    )


def abstract_mesh(config: MeshConfig, devices: int) -> AbstractMesh:
    """A mesh without real devices, for planning a run on another machine."""
    sizes = _in_use(config.sizes(devices))
    return AbstractMesh(tuple(sizes.values()), tuple(sizes), (AxisType.Auto,) * len(sizes))


def shards(mesh: AnyMesh, axis: str) -> int:
    """The number of shards into which the mesh splits a logical axis."""
    return math.prod(mesh.shape.get(name, 1) for name in RULES[axis])


def partition(mesh: AnyMesh, shape: Sequence[int], axes: Axes) -> PartitionSpec:
    """Maps logical axes to mesh axes by RULES. An axis that does not divide is replicated."""

    def split_by(size: int, axis: str | None) -> tuple[str, ...] | None:
        if axis is None or size % shards(mesh, axis):
            return None
        return tuple(name for name in RULES[axis] if mesh.shape.get(name, 1) > 1) or None

    return PartitionSpec(*(split_by(size, axis) for size, axis in zip(shape, axes, strict=True)))


def mesh_axes(entry: str | tuple[str, ...] | None) -> tuple[str, ...]:
    """The mesh axes in one entry of a `PartitionSpec`."""
    return (entry,) if isinstance(entry, str) else entry or ()


def sharding(mesh: AnyMesh, shape: Sequence[int] = (), axes: Axes = ()) -> NamedSharding:
    return NamedSharding(mesh, partition(mesh, shape, axes))


def active_mesh() -> AbstractMesh | None:
    """The current mesh, or None on one device and inside `shard_map`."""
    mesh = jax.sharding.get_abstract_mesh()
    return mesh if mesh.size > 1 and mesh.are_all_axes_auto else None


def active_shards(axis: str) -> int:
    """As `shards`, on the current mesh."""
    return 1 if (mesh := active_mesh()) is None else shards(mesh, axis)


def constrain(x: jax.Array, *axes: str | None) -> jax.Array:
    """Shards an activation by the logical names of its leading axes, if there is a mesh."""
    if (mesh := active_mesh()) is None:
        return x
    padded = (*axes, *[None] * (x.ndim - len(axes)))
    return jax.lax.with_sharding_constraint(x, sharding(mesh, x.shape, padded))


def on_mesh(mesh: AnyMesh, function: Callable[..., Any]) -> Callable[..., Any]:
    """Makes `constrain` see the mesh while the function is traced."""

    @functools.wraps(function)
    def traced(*args: Any, **kwargs: Any) -> Any:
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            return function(*args, **kwargs)

    return traced


def local_rows(mesh: Mesh, rows: int) -> np.ndarray:
    """The indices of the rows of a global batch that this host's devices hold."""
    parts = sharding(mesh, (rows,), ("batch",)).addressable_devices_indices_map((rows,))
    return np.unique([np.arange(rows)[part] for part in parts.values()])


def shard_batch(mesh: Mesh, batch: Mapping[str, np.ndarray]) -> dict[str, jax.Array]:
    """Turns this host's rows of a batch into global arrays that are sharded by row.

    Example:
        sharded = tj.shard_batch(mesh, next(experiment.batches(multiple=mesh.size)))
    """
    by_row = sharding(mesh, (shards(mesh, "batch"),), ("batch",))
    return {name: jax.make_array_from_process_local_data(by_row, x) for name, x in batch.items()}
