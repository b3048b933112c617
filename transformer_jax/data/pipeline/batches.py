"""Batches as a pure function of the step, so a run resumes anywhere and on any number of hosts."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Protocol

import numpy as np
from etils import epy

from transformer_jax.data.pipeline import packing
from transformer_jax.data.pipeline.examples import Arrays, Examples, read_windows
from transformer_jax.data.pipeline.store import Numbers, Store, within
from transformer_jax.data.tokenizers.tokenizer import Tokenizer
from transformer_jax.utils import logs

with epy.lazy_imports():  # It takes half a second, and only training needs it.
    import grain

MAX_ROW_DOCUMENTS = 32
"""A batch gives the lengths of its rows' documents if no row can have more than this many."""
Pick = Callable[[int], Numbers]
"""Given a batch's number of rows, which of them to read. One past the last is all padding."""


@dataclasses.dataclass(frozen=True)
class BatchSize:
    """In examples, or in tokens on the longest side, padding included."""

    examples: int | None = None
    tokens: int | None = None

    def rows(self, width: int, available: float = math.inf) -> int:
        rows = self.examples or max((self.tokens or 0) // width, 1)
        if not self.examples and rows > 32:
            rows -= rows % 8  # so that it suits the usual numbers of devices
        return int(min(rows, available))


class Batches(Protocol):
    per_epoch: int

    def first_steps(self) -> Sequence[int]:
        """A step for each shape of batch."""

    def get(self, step: int, pick: Pick = np.arange) -> Arrays: ...


def stream(batches: Batches, first: int, stop: int, pick: Pick = np.arange) -> Iterator[Arrays]:
    """The batches of some steps, prefetched by Grain."""
    if first >= stop:
        return
    with logs.root_logger_preserved():  # Importing Grain gives it a handler.
        steps = grain.MapDataset.range(first, stop).map(lambda step: batches.get(step, pick))
    options = grain.ReadOptions(num_threads=2, prefetch_buffer_size=8)
    iterator = iter(steps.to_iter_dataset(options))
    try:
        yield from iterator
    finally:
        iterator.close()


def peek(batches: Batches) -> tuple[int, Arrays]:
    """The number of rows of the largest batch, and one of them."""

    def first_row(step: int) -> tuple[int, Arrays]:
        counts = []

        def pick(rows: int) -> Numbers:
            counts.append(rows)
            return np.arange(1)

        batch = batches.get(step, pick)
        return counts[0], batch

    shapes = map(first_row, batches.first_steps())
    return max(shapes, key=lambda found: found[0] * sum(x.size for x in found[1].values()))


def _first_steps(firsts: Numbers, seed: int) -> list[int]:
    """The steps of the first epoch that read the first batch of each group."""
    order = _shuffled(int(firsts[-1]), seed, 0, np.arange(firsts[-1]))
    return np.flatnonzero(np.isin(order, firsts[:-1])).tolist()


def _shuffled(count: int, seed: int, epoch: int, places: Numbers) -> Numbers:
    """Some places of a permutation that is new each epoch, and never held in memory."""
    key = int(np.random.default_rng([seed, epoch, count]).integers(2**32))
    if count < 4096:  # Grain's permutation spends its time skipping over a block of 65,536.
        return np.random.default_rng(key).permutation(count)[places]
    with logs.root_logger_preserved():
        shuffle = grain.experimental.index_shuffle
    return np.array([shuffle(int(place), count - 1, key, 4) for place in places], np.int64)


def _lay_out(flat: Mapping[str, np.ndarray], filled: Numbers, width: int) -> Arrays:
    """Puts joined values into rows, each holding as many as `filled` says."""
    real = np.arange(width) < filled[:, None]
    arrays = {}
    for name, values in flat.items():
        arrays[name] = np.zeros(real.shape, np.float32 if values.dtype.kind == "f" else np.int32)
        arrays[name][real] = values
    return arrays


class ExampleBatches:
    """Every example once an epoch, packed or padded. Only a count of tokens can be packed."""

    def __init__(
        self, examples: Examples, size: BatchSize, context: int, pack: bool, seed: int = 0
    ) -> None:
        arrange = packing.packed if pack and not size.examples else packing.padded
        self._buckets = arrange(examples.lengths, context)
        self._rows = [size.rows(max(bucket.widths), len(bucket)) for bucket in self._buckets]
        counts = [-(-len(b) // rows) for b, rows in zip(self._buckets, self._rows, strict=True)]
        self._firsts = np.cumsum([0, *counts])
        self.per_epoch = sum(counts)
        self._examples, self._seed = examples, seed

    def first_steps(self) -> Sequence[int]:
        return _first_steps(self._firsts, self._seed)

    def get(self, step: int, pick: Pick = np.arange) -> Arrays:
        epoch, place = divmod(step, self.per_epoch)
        (number,) = _shuffled(self.per_epoch, self._seed, epoch, np.array([place]))
        index = int(np.searchsorted(self._firsts, number, side="right")) - 1
        bucket, size = self._buckets[index], self._rows[index]
        picked = pick(size)
        places = (number - self._firsts[index]) * size + picked
        real = (picked < size) & (places < len(bucket))
        rows = _shuffled(len(bucket), self._seed, epoch, places[real])

        counts = bucket.edges[rows + 1] - bucket.edges[rows]
        indices = bucket.members[np.repeat(bucket.edges[rows], counts) + within(counts)]
        flat, row_of = self._examples.read(indices, epoch), np.repeat(np.flatnonzero(real), counts)
        batch: Arrays = {}
        for side, (segments, names) in enumerate(self._examples.sides.items()):
            lengths = self._examples.lengths[indices, side]
            arrays = {name: flat[name] for name in names}
            arrays[segments] = np.repeat(within(counts) + 1, lengths)
            filled = np.bincount(row_of, lengths, minlength=len(picked))
            batch |= _lay_out(arrays, filled, bucket.widths[side])
        return batch


def _most_documents(lengths: Numbers, context: int) -> int:
    """The most documents that a row can touch, or any number above MAX_ROW_DOCUMENTS."""
    ends = np.cumsum(lengths, dtype=np.int64)
    # A row that begins with one document's last token reaches the n-th document after it if the
    # n - 1 between them leave a token for that.
    for count in range(1, min(len(ends), MAX_ROW_DOCUMENTS + 1)):
        if (ends[count - 1 : -1] - ends[:-count]).min() > context - 2:
            return count
    return min(len(ends), MAX_ROW_DOCUMENTS + 1)


def _segment_lengths(segments: Numbers, documents: int) -> Numbers:
    """A row's ids start at 1, or at 2 where it begins with a document's first token."""
    numbers = np.where(segments > 0, segments - segments[:, :1], documents)
    counts = [np.bincount(row, minlength=documents + 1)[:documents] for row in numbers]
    return np.array(counts, np.int32).reshape(len(segments), documents)


class StreamBatches:
    """Documents joined end to end and cut into full rows, at other places each epoch."""

    def __init__(
        self,
        store: Store,
        tokenizer: Tokenizer,
        size: BatchSize,
        context: int,
        documents: int,
        seed: int = 0,
    ) -> None:
        self._windows = -(-store.total // context) + 1  # A shift leaves a short one at each end.
        self._size = size.rows(context, self._windows)
        self.per_epoch = -(-self._windows // self._size)
        self._store, self._tokenizer, self._context = store, tokenizer, context
        self._documents, self._seed = documents, seed
        self._row_documents = _most_documents(store.lengths[:, 0], context)

    def first_steps(self) -> Sequence[int]:
        return [0]

    def get(self, step: int, pick: Pick = np.arange) -> Arrays:
        epoch, place = divmod(step, self.per_epoch)
        picked = pick(self._size)
        # The rows are spread evenly, as a last batch of a row or two would be a step of noise.
        first, stop = (n * self._windows // self.per_epoch for n in (place, place + 1))
        real = first + picked < stop
        windows = np.full(len(picked), self._windows)
        windows[real] = _shuffled(self._windows, self._seed, epoch, first + picked[real])
        shift = np.random.default_rng([self._seed, epoch]).integers(self._context)
        starts, stops = (
            np.clip((windows + n) * self._context - shift, 0, self._store.total) for n in (0, 1)
        )
        flat = read_windows(self._store, self._tokenizer, starts, stops - starts)
        batch = _lay_out(flat, stops - starts, self._context)
        begins = batch.pop("begins")
        if self._documents > 1:  # One document needs no segment ids.
            segments = np.cumsum(begins, axis=1, dtype=np.int32) + 1
            batch["segments"] = segments * (batch["weights"] > 0)
            if self._row_documents <= MAX_ROW_DOCUMENTS:
                batch["segment_lengths"] = _segment_lengths(batch["segments"], self._row_documents)
        return batch


class RowBatches:
    """Examples that each fill a row of fixed shapes, made when they are needed, once an epoch."""

    def __init__(
        self,
        groups: Sequence[Sequence[int]],
        row: Callable[[int, int], Arrays],
        rows: int,
        seed: int = 0,
    ) -> None:
        """`row` takes an example's number and the epoch. A group has the numbers of like shapes."""
        self._groups, self._row, self._seed = groups, row, seed
        self._rows = [min(rows, len(group)) for group in groups]
        self._firsts = np.cumsum([0, *(-(-len(group) // rows) for group in groups)])
        self.per_epoch = int(self._firsts[-1])

    def first_steps(self) -> Sequence[int]:
        return _first_steps(self._firsts, self._seed)

    def get(self, step: int, pick: Pick = np.arange) -> Arrays:
        epoch, place = divmod(step, self.per_epoch)
        (number,) = _shuffled(self.per_epoch, self._seed, epoch, np.array([place]))
        index = int(np.searchsorted(self._firsts, number, side="right")) - 1
        group, (begin, end) = self._groups[index], self._firsts[index : index + 2]
        first, stop = ((number - begin + n) * len(group) // (end - begin) for n in (0, 1))
        places = first + pick(self._rows[index])
        real = np.flatnonzero(places < stop)
        chosen = _shuffled(len(group), self._seed, epoch, places[real])
        rows = [self._row(group[i], epoch) for i in chosen] or [self._row(group[0], epoch)]
        batch = {name: np.zeros((len(places), *x.shape), x.dtype) for name, x in rows[0].items()}
        for at, row in zip(real, rows, strict=False):
            for name, x in row.items():
                batch[name][at] = x
        return batch
