"""Losses that a block adds to the task's, such as one that balances a mixture of experts."""

import contextlib
import contextvars
from collections.abc import Iterator

from jaxtyping import Array, Float

AuxiliaryLosses = dict[str, Float[Array, ""]]
"""Sums over the tokens, by name."""
_collected: contextvars.ContextVar[AuxiliaryLosses | None] = contextvars.ContextVar(
    "auxiliary losses", default=None
)


def added(a: AuxiliaryLosses, b: AuxiliaryLosses) -> AuxiliaryLosses:
    return a | {name: a.get(name, 0) + loss for name, loss in b.items()}


@contextlib.contextmanager
def collect() -> Iterator[AuxiliaryLosses]:
    """Gives a dictionary that fills with the losses of the stacks that run meanwhile."""
    losses: AuxiliaryLosses = {}
    token = _collected.set(losses)
    try:
        yield losses
    finally:
        _collected.reset(token)


def report(losses: AuxiliaryLosses) -> None:
    """A stack calls this once, outside any loop or recomputation of its blocks."""
    if (collected := _collected.get()) is not None:
        collected.update(added(collected, losses))
