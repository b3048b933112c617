"""A feed-forward layer in which each token passes through a few of many experts."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, PartitionSpec
from jaxtyping import Array, Bool, Float, Int

from transformer_jax import sharding
from transformer_jax.hardware.compute import DEFAULT, Compute
from transformer_jax.layers.experts.balancing import Routing
from transformer_jax.layers.experts.dispatch import run_experts
from transformer_jax.layers.feed_forward import FeedForward
from transformer_jax.layers.linear import project, uniform, weight
from transformer_jax.layers.parameters import Role
from transformer_jax.utils.flax import nnx

Vectors = Float[Array, "batch length width"]
Probabilities = Float[Array, "batch length experts"]
Real = Bool[Array, "batch length"]


class Router(nnx.Module):
    """Each expert's probability for a token. Muon, LoRA and int8 all leave its matrix alone."""

    def __init__(self, width: int, experts: int, compute: Compute, rngs: nnx.Rngs) -> None:
        # Small logits let the balancing loss even the loads out within a few steps.
        initial = uniform(rngs, (experts, width), 0.1 * width**-0.5)
        self.kernel = weight(initial, (None, None), Role.MATRIX)
        self.compute = compute

    def __call__(self, x: Vectors) -> Probabilities:
        return jax.nn.softmax(project(x, self.kernel[...], self.compute).reshape(*x.shape[:2], -1))


class MixtureOfExperts(nnx.Module):
    """Σ gate * expert(x), over the `active` experts that the router finds likeliest for a token.

    A gate is that probability, and with `normalise`, a token's gates are scaled to sum to 1.
    `options` are those of `FeedForward`.
    """

    def __init__(
        self,
        width: int,
        hidden: int,
        experts: int,
        active: int,
        *,
        rngs: nnx.Rngs,
        normalise: bool = True,
        compute: Compute = DEFAULT,
        **options: Any,
    ) -> None:
        self.router = Router(width, experts, compute, rngs)
        self.experts = FeedForward(
            width, hidden, experts=experts, compute=compute, rngs=rngs, **options
        )
        self.active, self.normalise, self.compute = active, normalise, compute

    def __call__(self, x: Vectors, real: Real | None = None) -> tuple[Vectors, Routing]:
        """Where `real` is False, a token is padding. It goes to no expert, and gives zeros."""
        x = x.astype(self.compute.activation_dtype)
        real = jnp.broadcast_to(True if real is None else real, x.shape[:2])
        inputs = x, (probabilities := self.router(x)), real
        if (mesh := sharding.active_mesh()) is None:
            y, chosen = self._on_one_device((), (), self.experts, *inputs)
        else:
            y, chosen = self._on_mesh(mesh, *inputs)
        return y, Routing.of(probabilities, chosen, real)

    def _on_mesh(
        self, mesh: AbstractMesh, x: Vectors, probabilities: Probabilities, real: Real
    ) -> Any:
        """Each device has whole experts, and runs them on the tokens of all that have the rest."""
        tokens = sharding.partition(mesh, x.shape[:2], ("batch", "length"))
        by_expert = sharding.partition(mesh, probabilities.shape[2:], ("experts",))
        owners = sharding.mesh_axes(by_expert[0])
        exchanged = tuple(axis for axis in owners if axis in sharding.mesh_axes(tokens[0]))
        experts = self.experts
        if sharding.shards(mesh, "embed") > 1 and self.compute.platform.narrow_activations:
            experts = jax.tree.map(self._narrowed, experts)  # so that fewer bytes are gathered
        return jax.shard_map(
            functools.partial(self._on_one_device, owners, exchanged),
            mesh=mesh,
            in_specs=(PartitionSpec(by_expert[0]), tokens, tokens, tokens),
            out_specs=tokens,
            check_vma=False,
        )(experts, x, probabilities, real)

    def _narrowed(self, array: Array) -> Array:
        is_matrix = array.ndim == 3 and array.dtype == jnp.float32
        return array.astype(self.compute.dtype) if is_matrix else array

    def _on_one_device(
        self,
        owners: tuple[str, ...],
        exchanged: tuple[str, ...],
        experts: FeedForward,
        x: Vectors,
        probabilities: Probabilities,
        real: Real,
    ) -> tuple[Vectors, Int[Array, "batch length active"]]:
        """The experts are split along the mesh axes `owners`, and the tokens along `exchanged`."""
        total = probabilities.shape[-1]
        chosen, gates = self._choose(probabilities.reshape(-1, total), real.ravel())
        rows, choices = x.reshape(-1, x.shape[-1]), chosen
        if exchanged:
            rows, choices, gates = jax.lax.all_gather((rows, choices, gates), exchanged, tiled=True)
        if owners:
            choices -= jax.lax.axis_index(owners) * (total // jax.lax.axis_size(owners))
        y = run_experts(experts, rows, choices, gates, total, self.compute)
        if exchanged:
            y = jax.lax.psum_scatter(y, exchanged, tiled=True)
        if others := tuple(axis for axis in owners if axis not in exchanged):
            y = jax.lax.psum(y, others)
        return y.reshape(x.shape), chosen.reshape(*real.shape, -1)

    def _choose(
        self, probabilities: Float[Array, "tokens experts"], real: Bool[Array, "tokens"]
    ) -> tuple[Int[Array, "tokens active"], Float[Array, "tokens active"]]:
        total = probabilities.shape[-1]
        chosen = jax.lax.top_k(jax.lax.stop_gradient(probabilities), self.active)[1]
        gates = jnp.sum(probabilities[:, None] * jax.nn.one_hot(chosen, total), axis=-1)
        if self.normalise:
            gates /= gates.sum(axis=-1, keepdims=True)
        return jnp.where(real[:, None], chosen, total), gates
