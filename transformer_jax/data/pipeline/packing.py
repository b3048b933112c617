"""Arranges examples into rows of a few fixed lengths, from their lengths alone."""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Int

from transformer_jax.data.pipeline.store import Numbers

Lengths = Int[np.ndarray, "examples sides"]
MAX_SHAPES = 4


@dataclasses.dataclass(frozen=True)
class Bucket:
    """One corpus's rows of one shape. Row r holds the examples members[edges[r] : edges[r + 1]]."""

    widths: tuple[int, ...]
    members: Numbers
    edges: Numbers

    def __len__(self) -> int:
        return len(self.edges) - 1


def padded(corpora: Sequence[Lengths], context: int) -> list[list[Bucket]]:
    """One example a row, in the few lengths that need the least padding.

    For each shape, there is a bucket of each corpus.
    """
    lengths = np.concatenate(corpora)
    longest = lengths.max(axis=1)
    bucket_of = np.searchsorted(_best_limits(longest), longest)
    shapes = []
    for is_member in (bucket_of == index for index in np.unique(bucket_of)):
        widths, members = _widths(lengths[is_member], context), _by_corpus(is_member, corpora)
        shapes.append([Bucket(widths, own, np.arange(len(own) + 1)) for own in members])
    return shapes


def packed(corpora: Sequence[Lengths], context: int) -> list[list[Bucket]]:
    """Several examples a row. Rows stay short, as attention costs the square of their length."""
    lengths = np.concatenate(corpora)
    longest = lengths.max(axis=1)
    typical = int(max(3 * longest.mean(), np.quantile(longest, 0.99)))
    # Rare long examples get a shape of their own, rather than lengthen every row.
    groups = (
        [longest <= typical, longest > typical] if longest.max() > 2 * typical else [longest > 0]
    )
    shapes = []
    for is_member in groups:
        member_lengths = lengths[is_member]
        widths = _widths(
            np.maximum(member_lengths.max(axis=0), 3 * member_lengths.mean(axis=0))[None], context
        )
        buckets = []
        for own_lengths, members in zip(corpora, _by_corpus(is_member, corpora), strict=True):
            rows = _assign(own_lengths[members], np.array(widths))
            edges = np.concatenate([[0], np.cumsum(np.bincount(rows))])
            buckets.append(Bucket(widths, members[np.argsort(rows, kind="stable")], edges))
        shapes.append(buckets)
    return shapes


def _by_corpus(
    is_member: Bool[np.ndarray, "examples"], corpora: Sequence[Lengths]
) -> list[Numbers]:
    """The indices of the marked examples, each within its own corpus."""
    return list(map(np.flatnonzero, np.split(is_member, np.cumsum(list(map(len, corpora)))[:-1])))


def _widths(lengths: np.ndarray, context: int) -> tuple[int, ...]:
    """The longest length on each side, rounded up to a multiple of 8, and at most the context."""
    return tuple(min(int(-(-longest // 8) * 8), context) for longest in lengths.max(axis=0))


def _best_limits(longest: Numbers) -> list[int]:
    """The bucket lengths that need the least padding, found by dynamic programming."""
    step = 8 * max(int(longest.max()) // 512, 1)
    limits = np.unique(-(-longest // step) * step).tolist()
    fit = np.cumsum(np.bincount(np.searchsorted(limits, longest))).tolist()

    @functools.cache
    def best(last: int, shapes: int) -> tuple[int, list[int]]:
        """The fewest padded tokens for the examples up to limits[last], and the limits used."""
        options = [(fit[last] * limits[last], [limits[last]])]
        for before in range(last if shapes > 1 else 0):
            cost, used = best(before, shapes - 1)
            options.append((cost + (fit[last] - fit[before]) * limits[last], [*used, limits[last]]))
        return min(options)

    return best(len(limits) - 1, MAX_SHAPES)[1]


def _assign(lengths: Lengths, widths: Numbers) -> Numbers:
    """Each example's row.

    Examples are dealt like cards, longest first and each round's longest to the emptiest row, so
    rows fill evenly. Those that do not fit are dealt again, to new rows.
    """
    rows = np.empty(len(lengths), np.int64)
    waiting = np.argsort(-(lengths / widths.astype(np.float32)).max(axis=1), kind="stable")
    first = 0
    while len(waiting):
        count = min(int(np.max(lengths[waiting].sum(axis=0) / widths) * 1.06) + 1, len(waiting))
        used, left = np.zeros((count, len(widths)), np.int32), []
        for start in range(0, len(waiting), count):
            hand = waiting[start : start + count]
            targets = np.argsort((used / widths).max(axis=1), kind="stable")[: len(hand)]
            fits = np.all(used[targets] + lengths[hand] <= widths, axis=1)
            used[targets[fits]] += lengths[hand[fits]]
            rows[hand[fits]] = first + targets[fits]
            left.append(hand[~fits])
        waiting, first = np.concatenate(left), first + count
    return rows
