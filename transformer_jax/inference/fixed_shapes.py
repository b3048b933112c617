"""A session whose shapes follow from its requests alone, and never from what the model writes.

It suits requests that come again with other weights, as a run's validations do: only the first
time compiles. An ordinary session's shapes are tighter, and so faster once they are compiled.
"""

import collections
from collections.abc import Sequence

from jax.sharding import Mesh

from transformer_jax.inference.engine import Engine
from transformer_jax.inference.requests import Request
from transformer_jax.inference.session import Session
from transformer_jax.inference.shapes import FixedSizer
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
            Engine(model, mesh, Method.of(group[0].config), sizer=FixedSizer).run(group)
