"""A session whose shapes follow from its requests alone, and never from what the model writes.

It suits requests that come again with other weights, as a run's validations do: only the first
time compiles. An ordinary session's shapes are tighter, and so faster once they are compiled.
"""

import collections
from collections.abc import Collection, Sequence

from jax.sharding import Mesh

from transformer_jax import sharding
from transformer_jax.inference.engine import Engine
from transformer_jax.inference.programs import Shape
from transformer_jax.inference.requests import Request, Running
from transformer_jax.inference.session import Session
from transformer_jax.inference.shapes import Sizer
from transformer_jax.inference.state import Method
from transformer_jax.models.text import Decodable

SOURCE_LENGTHS = (64, 256, 1024)
"""Sources are grouped at these lengths, so that a few long ones do not slow the others."""


class FixedShapeSession(Session):
    def run(self, model: Decodable, mesh: Mesh, requests: Sequence[Request]) -> None:
        groups = collections.defaultdict(list)
        for request in requests:
            length = 0 if request.source is None else len(request.source)
            groups[sum(length > edge for edge in SOURCE_LENGTHS)].append(request)
        for group in groups.values():
            _FixedEngine(model, mesh, Method.of(group[0].config)).run(group)


class _FixedEngine(Engine):
    def __init__(self, model: Decodable, mesh: Mesh, method: Method) -> None:
        super().__init__(model, mesh, method)
        self._sizer = _FixedSizer(model, self._arrays, method, sharding.shards(mesh, "batch"))


class _FixedSizer(Sizer):
    """Chooses once, with space for the longest source and for every output at its limit."""

    def choose(
        self, current: Shape | None, running: Sequence[Running], waiting: Collection[Running]
    ) -> Shape:
        if current is not None:
            return current
        self._longest = max(waiting, key=lambda x: x.source_length)
        shape = self._needed(list(waiting), len(waiting))
        shape = shape._replace(size=max(shape.size, *(x.max_length for x in waiting)))
        fitting = max(self._platform.cache_bytes // self._cache_bytes(shape), 1)
        return shape._replace(slots=min(shape.slots, self._devices << (fitting.bit_length() - 1)))

    def encoder_batch(self, shape: Shape, group: Sequence[Running]) -> tuple[tuple[int, ...], int]:
        return super().encoder_batch(shape, [self._longest])
