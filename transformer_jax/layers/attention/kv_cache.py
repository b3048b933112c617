"""What a decoder keeps between calls: a value that is passed in and returned.

A cache has slots, one for each sequence, and every array has the slots as its first axis. Under
beam search a slot has several beams. They append to one list of keys and values, in which position
p of lane b stands at p * beams + b. A table of ancestors says which lane each beam reads at each
position, so reordering the beams never moves a key.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Shaped

from transformer_jax.layers.attention.kernels import Heads

SPARE_ENTRIES = 512
"""The ring of a sliding window holds this many tokens more than the window."""


class KeysValues(NamedTuple):
    """Projected keys and values, each laid out as its product reads it fastest."""

    keys: Float[Array, "batch kv_heads head_dim length"]
    values: Float[Array, "batch kv_heads length head_dim"]

    @classmethod
    def of(cls, key: Heads, value: Heads) -> Self:
        return cls(key.transpose(0, 2, 3, 1), value.swapaxes(1, 2))

    def heads(self) -> tuple[Heads, Heads]:
        return self.keys.transpose(0, 3, 1, 2), self.values.swapaxes(1, 2)

    def write(self, key: Heads, value: Heads, index: Int[Array, "batch tokens"]) -> Self:
        """A token whose index is out of range is dropped."""

        if len(index) == 1 or self.keys.shape[1] == 1:
            # Given an axis of size 1 to map over, XLA's CPU backend would copy the whole cache.
            rows, heads = np.indices((len(index), 1, self.keys.shape[1]), sparse=True)[::2]
            at = rows, heads, index[..., None]
            keys = self.keys.at[at[0], at[1], :, at[2]].set(
                key.astype(self.keys.dtype), mode="drop"
            )
            return type(self)(keys, self.values.at[at].set(value.astype(keys.dtype), mode="drop"))

        def put(keys: Array, values: Array, key: Array, value: Array, index: Array) -> Any:
            how: dict[str, Any] = {"mode": "drop", "unique_indices": True}
            keys = keys.at[:, index].set(key.T.astype(keys.dtype), **how)
            return keys, values.at[index].set(value.astype(values.dtype), **how)

        put_all = jax.vmap(jax.vmap(put, (0, 0, 1, 1, None)))
        return type(self)(*put_all(self.keys, self.values, key, value, index))


class BeamState(NamedTuple):
    """Arrays of shape [slots, beams, ...] that each token overwrites, such as a recurrent state."""

    arrays: tuple[Array, ...]

    def scan(
        self,
        step: Callable[[tuple[Array, ...], tuple[Array, ...]], tuple[tuple[Array, ...], Array]],
        inputs: tuple[Shaped[Array, "slots tokens ..."], ...],
        real: Bool[Array, "slots tokens"],
    ) -> tuple[Shaped[Array, "slots tokens ..."], Self]:
        """Runs `step(state, token)` token by token, with a row for each beam of each slot."""
        slots, beams = self.arrays[0].shape[:2]

        def by_step(x: Array) -> Array:
            return x.reshape(slots * beams, -1, *x.shape[2:]).swapaxes(0, 1)

        def unless_padding(state: tuple[Array, ...], token: Any) -> tuple[Any, Array]:
            new, output = step(state, token[0])
            return jax.tree.map(lambda a, b: jnp.where(token[1], a.T, b.T).T, new, state), output

        rows = tuple(x.reshape(-1, *x.shape[2:]) for x in self.arrays)
        rows, outputs = jax.lax.scan(unless_padding, rows, jax.tree.map(by_step, (inputs, real)))
        state = type(self)(tuple(x.reshape(slots, beams, *x.shape[1:]) for x in rows))
        return outputs.swapaxes(0, 1).reshape(*real.shape, *outputs.shape[2:]), state


LayerCache = KeysValues | BeamState


class Source(NamedTuple):
    """An encoder's output, as a decoder's layers read it. The beams of a slot share it."""

    layers: list[KeysValues]
    mask: Bool[Array, "slots length"]


class NewTokens(NamedTuple):
    """Where the tokens that extend a cache stand. With several beams, each has one token."""

    positions: Int[Array, "slots tokens"]
    real: Bool[Array, "slots tokens"]
    """False for padding, which leaves the cache as it is."""
    destinations: Int[Array, "slots tokens"]
    """Where each goes in a list of keys."""
    visible: Bool[Array, "slots tokens keys"]
    beams: int

    def columns(self, chosen: slice) -> "NewTokens":
        arrays = self.positions, self.real, self.destinations, self.visible
        positions, real, destinations, visible = (x[:, chosen] for x in arrays)
        return NewTokens(positions, real, destinations, visible, self.beams)

    @property
    def distances(self) -> Int[Array, "slots tokens keys"]:
        """How far each key is ahead of each token."""
        return jnp.arange(self.visible.shape[2]) // self.beams - self.positions[..., None]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Cache:
    layers: list[LayerCache]
    lengths: Int[Array, "slots"]
    """The tokens that each slot has read."""
    ancestors: Int[Array, "slots beams capacity"]
    """The lane that holds each beam's token at each position."""
    sources: tuple[Source, ...] = ()
    """One for each encoder."""

    @classmethod
    def empty(cls, layers: list[LayerCache], slots: int, beams: int, capacity: int) -> Self:
        return cls(layers, jnp.zeros(slots, "int32"), jnp.zeros((slots, beams, capacity), "int32"))

    @property
    def beams(self) -> int:
        return self.ancestors.shape[1]

    @property
    def can_rewind(self) -> bool:
        """Whether lowering a length, down to `shortest_prefix`, forgets the tokens after it."""
        return all(isinstance(layer, KeysValues) for layer in self.layers)

    def shortest_prefix(self, written: int) -> int:
        """How far back a slot can go from this many tokens. A window's ring has lost the rest."""
        entries = min(x.keys.shape[3] for x in self.layers if isinstance(x, KeysValues))
        has_wrapped = entries < self.beams * min(written, self.ancestors.shape[2])
        return written - SPARE_ENTRIES if has_wrapped else 0

    def advance(self, tokens: int, counts: Int[Array, "slots"]) -> tuple[NewTokens, Self]:
        """Makes room for `counts` more positions in each slot, given `tokens` columns of ids."""
        (_, beams, capacity), column = self.ancestors.shape, jnp.arange(tokens)
        offset, lane = column // beams, column % beams
        positions, real = self.lengths[:, None] + offset, offset < counts[:, None]
        index = jnp.where(real, positions * beams + lane, beams * capacity + column)
        visible, ancestors = jnp.arange(capacity) <= positions[..., None], self.ancestors
        if beams > 1:
            assert tokens == beams, "each beam reads one token at a time"
            is_new = jnp.arange(capacity) == positions[..., None]
            ancestors = jnp.where(is_new, lane[:, None], ancestors)
            visible = visible[..., None] & (ancestors[..., None] == lane)
        # XLA would compute the mask again for every head of every layer.
        visible = jax.lax.optimization_barrier(visible.reshape(*positions.shape, -1))
        new = NewTokens(positions, real, index, visible, beams)
        return new, dataclasses.replace(self, lengths=self.lengths + counts, ancestors=ancestors)

    def follow(self, parents: Int[Array, "slots beams"]) -> Self:
        """The cache in which each beam goes on from its parent."""

        def of_parents(x: Array) -> Array:
            return jax.vmap(lambda beams, chosen: beams[chosen])(x, parents)

        layers = [
            jax.tree.map(of_parents, layer) if isinstance(layer, BeamState) else layer
            for layer in self.layers
        ]
        return dataclasses.replace(self, layers=layers, ancestors=of_parents(self.ancestors))

    def with_beams(self, beams: int) -> Self:
        """Copies of each slot's first lane, which is where a prompt is kept."""

        def copies(layer: LayerCache) -> LayerCache:
            def along(x: Array, axis: int) -> Array:
                return jnp.repeat(jax.lax.slice_in_dim(x, 0, None, self.beams, axis), beams, axis)

            if isinstance(layer, BeamState):
                return BeamState(tuple(along(x, 1) for x in layer.arrays))
            return KeysValues(along(layer.keys, 3), along(layer.values, 2))

        if beams == self.beams:
            return self
        ancestors = jnp.zeros((len(self.lengths), beams, self.ancestors.shape[2]), "int32")
        return dataclasses.replace(self, layers=list(map(copies, self.layers)), ancestors=ancestors)
