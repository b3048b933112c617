"""A model's structure without its weights: what is needed to create, shard and run them."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from transformer_jax import sharding
from transformer_jax.layers.dropout import fold
from transformer_jax.layers.parameters import Role, Roles, role_of
from transformer_jax.utils.flax import nnx

Weights = dict[str, Array]
"""A model's arrays by dotted name, such as `decoder.blocks.0.mixer.query.kernel`."""


def _variables(state: nnx.State) -> dict[str, Any]:
    return {".".join(map(str, path)): variable for path, variable in nnx.to_flat_state(state)}


def weights_of(model: nnx.Module) -> Weights:
    return {name: variable.get_value() for name, variable in _variables(nnx.state(model)).items()}


class _CheapKeys(nnx.RngStream):
    """Derives keys by a hash, since Flax's take longer to trace and compile than all the layers."""

    def __init__(self, seed: int | Array) -> None:
        super().__init__(jax.random.wrap_key_data(jnp.array([seed, 1], jnp.uint32)), tag="default")
        self.numbers = nnx.static(itertools.count())

    def __call__(self) -> Array:
        return _nth_key(self.key.get_value(), next(self.numbers))


@jax.jit
def _nth_key(key: Array, number: int) -> Array:
    return jax.random.wrap_key_data(fold(key, number))


def _rngs(seed: int | Array) -> Any:
    rngs: Any = nnx.Rngs()
    rngs.default = _CheapKeys(seed)
    return rngs


class Blueprint:
    """Splits a model once, without allocating it, so that steps can run under plain `jax.jit`."""

    def __init__(self, build: Callable[[nnx.Rngs], nnx.Module]) -> None:
        self._build = build
        self.abstract: Any = jax.eval_shape(lambda: build(_rngs(0)))
        self._graph, state = nnx.split(self.abstract)
        self._structure = jax.tree.structure(state)
        variables = _variables(state)
        self.shapes = {name: variable.get_value() for name, variable in variables.items()}
        self.roles: Roles = {
            name: role_of(name, self.shapes[name].ndim, variable.get_metadata().get("role"))
            for name, variable in variables.items()
        }
        self.axes: dict[str, sharding.Axes] = {
            name: variable.get_metadata().get("axes", self._plain_axes(name))
            for name, variable in variables.items()
        }

    def _plain_axes(self, name: str) -> sharding.Axes:
        """Of a plain Flax module's weights, `mesh.fsdp` splits the matrices inside blocks."""
        is_split = Role.BLOCK_MATRIX in self.roles[name]
        return ("embed", None) if is_split else (None,) * self.shapes[name].ndim

    @property
    def trainable(self) -> list[str]:
        """The weights that training may change: all, or with LoRA, its factors and the head."""
        if not any(Role.LORA in role for role in self.roles.values()):
            return list(self.roles)
        return [name for name, role in self.roles.items() if role & (Role.LORA | Role.HEAD)]

    def initial(self, seed: int | Array) -> Weights:
        """Freshly initialised weights."""
        return weights_of(self._build(_rngs(seed)))

    def merge(self, weights: Mapping[str, Any]) -> Any:
        """The model, holding these weights."""
        state = jax.tree.unflatten(self._structure, [weights[name] for name in self.shapes])
        return nnx.merge(self._graph, state)

    def sharded_shapes(self, mesh: sharding.AnyMesh) -> dict[str, jax.ShapeDtypeStruct]:
        """Each weight's shape, with its sharding on the mesh."""
        return {
            name: jax.ShapeDtypeStruct(
                x.shape, x.dtype, sharding=sharding.sharding(mesh, x.shape, self.axes[name])
            )
            for name, x in self.shapes.items()
        }
