"""Which corpus each row of a mixture comes from, as a pure function of the row's number."""

import logging
from collections.abc import Iterator, Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from transformer_jax.data.pipeline.store import Numbers

log = logging.getLogger(__name__)

T = TypeVar("T", covariant=True)
RESOLUTION = 1024
"""Amounts of rows are counted in fractions this fine, so that all arithmetic is in integers."""


class Weighted(NamedTuple, Generic[T]):
    """A corpus in a mixture. Either all have a weight, or none has and each counts by its size."""

    name: str
    weight: float | None
    content: T
    adds: float = 0.0
    """Above 0, it was made from the corpus before it, to each pass of which it adds this share."""


class Draw(NamedTuple):
    """Rows of a batch that come from one pass over one corpus."""

    corpus: int
    epoch: int
    """How many passes over this corpus came before."""
    indices: Numbers
    """Which of the numbers that were asked for."""
    positions: Numbers
    """The position of each in the pass."""


def shares(weights: Sequence[float | None], sizes: Sequence[int]) -> list[float]:
    """Each corpus's part of training. They add up to 1."""
    amounts = [weight or size for weight, size in zip(weights, sizes, strict=True)]
    return [amount / sum(amounts) for amount in amounts]


def passes(corpora: Sequence[Weighted[T]], sizes: Sequence[int]) -> list[float]:
    """How often each corpus is read in one epoch, which is as long as all of them together."""
    real = [(corpus, size) for corpus, size in zip(corpora, sizes, strict=True) if not corpus.adds]
    total = sum(size for _, size in real)
    own_shares = iter(shares([corpus.weight for corpus, _ in real], [size for _, size in real]))
    counts: list[float] = []
    for index, (corpus, size) in enumerate(zip(corpora, sizes, strict=True)):
        if corpus.adds:
            counts.append(corpus.adds * counts[-1] * sizes[index - 1] / size)
            continue
        share = next(own_shares)
        counts.append(share * total / size if corpus.weight else 1.0)
        if len(real) > 1:
            message = "%s makes %.3g%% of training, and is read %.3g time(s) an epoch."
            log.info(message, corpus.name, 100 * share, counts[-1])
    return counts


class Interleaving:
    """An endless sequence of rows, in which each corpus's rows are spread evenly.

    Each corpus goes through its rows pass after pass, whether or not an epoch ends in between. So
    no row is read twice before all have been read once, however small the corpus's weight.
    """

    def __init__(self, rows: Sequence[int], passes: Sequence[float]) -> None:
        self._rows = rows
        self._amounts = [
            max(round(RESOLUTION * count * times), 1) if count else 0
            for count, times in zip(rows, passes, strict=True)
        ]
        self.per_epoch = max(round(sum(self._amounts) / RESOLUTION), 1)

    def draws(self, epoch: int, positions: Numbers) -> Iterator[Draw]:
        """Where the rows at some positions of an epoch come from. There is always one draw."""
        present = [corpus for corpus, amount in enumerate(self._amounts) if amount]
        indices = np.arange(len(positions))
        if len(self._rows) == 1 or not len(positions):
            yield Draw(present[0], epoch, indices, positions)
            return
        numbers = positions.astype(object) + epoch * self.per_epoch  # Products outgrow 64 bits.
        for corpus in present:
            # Of the first n rows that earlier corpora leave, this one has floor(n * its share).
            amount, rest = self._amounts[corpus], sum(self._amounts[corpus:])
            before = numbers * amount // rest
            is_own = (numbers + 1) * amount // rest > before
            epochs, own = np.divmod(before[is_own].astype(np.int64), self._rows[corpus])
            for number in np.unique(epochs).tolist():
                in_pass = epochs == number
                yield Draw(corpus, number, indices[is_own][in_pass], own[in_pass])
            indices, numbers = indices[~is_own], (numbers - before)[~is_own]
