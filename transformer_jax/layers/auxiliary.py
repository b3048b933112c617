"""Losses that a block adds to the task's, such as one that balances a mixture of experts."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from transformer_jax.layers.experts.balancing import ROUTING

AuxiliaryLosses = dict[str, Any]
"""Sums over the tokens, by name. Under ROUTING, a mixture of experts gives its `Routing`."""
RealRows = Bool[Array, "rows"] | None
_collecting: contextvars.ContextVar[tuple[AuxiliaryLosses, RealRows] | None] = (
    contextvars.ContextVar("auxiliary losses", default=None)
)


def added(a: AuxiliaryLosses, b: AuxiliaryLosses) -> AuxiliaryLosses:
    return a | b | {name: jax.tree.map(jnp.add, a[name], b[name]) for name in a if name in b}


@contextlib.contextmanager
def collect(real_rows: RealRows = None) -> Iterator[AuxiliaryLosses]:
    """Gives a dictionary that fills with the losses of the stacks that run meanwhile.

    The routing of a row that is not real is left out.
    """
    losses: AuxiliaryLosses = {}
    token = _collecting.set((losses, real_rows))
    try:
        yield losses
    finally:
        _collecting.reset(token)


def report(losses: AuxiliaryLosses) -> None:
    """A stack calls this outside any compiled loop or recomputation of its blocks."""
    if (collecting := _collecting.get()) is None:
        return
    collected, real_rows = collecting
    if ROUTING in losses:
        losses = losses | {ROUTING: losses[ROUTING].over_rows(real_rows)}
    collected.update(added(collected, losses))
