"""Batches as a pure function of the step, so a run resumes anywhere and on any number of hosts."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Protocol

import numpy as np
from etils import epy

from transformer_jax.data.pipeline import draws, packing
from transformer_jax.data.pipeline.draws import Draw, Interleaving, Weighted
from transformer_jax.data.pipeline.examples import Arrays, Examples, read_windows
from transformer_jax.data.pipeline.store import Numbers, Store, within
from transformer_jax.data.tokenizers.tokenizer import Tokenizer
from transformer_jax.utils import logs

with epy.lazy_imports():  # It takes half a second, and only training needs it.
    import grain

MAX_ROW_DOCUMENTS = 32
"""A batch has `segment_lengths` only if no row can hold more documents than this."""
Pick = Callable[[int], Numbers]
"""Takes a batch's number of rows, and says which to read. A row past the last is all padding."""


@dataclasses.dataclass(frozen=True)
class BatchSize:
    """A count of examples, or a count of tokens on the longer side, padding included."""

    examples: int | None = None
    tokens: int | None = None

    def rows(self, width: int, available: float = math.inf) -> int:
        rows = self.examples or max((self.tokens or 0) // width, 1)
        if not self.examples and rows > 32:
            rows -= rows % 8  # This divides among the usual numbers of devices.
        return int(min(rows, available))


class Batches(Protocol):
    per_epoch: int

    def first_steps(self) -> Sequence[int]:
        """For each shape of batch, one step that has it."""

    def get(self, step: int, pick: Pick = np.arange) -> Arrays: ...


def stream(batches: Batches, first: int, stop: int, pick: Pick = np.arange) -> Iterator[Arrays]:
    """The batches of some steps, prefetched by Grain."""
    if first >= stop:
        return
    with logs.root_logger_preserved():  # Importing Grain adds a handler to it.
        steps = grain.MapDataset.range(first, stop).map(lambda step: batches.get(step, pick))
    options = grain.ReadOptions(num_threads=2, prefetch_buffer_size=8)
    iterator = iter(steps.to_iter_dataset(options))
    try:
        yield from iterator
    finally:
        iterator.close()


def peek(batches: Batches) -> tuple[int, Arrays]:
    """The number of rows in the largest batch, and a batch of only its first row."""

    def first_row(step: int) -> tuple[int, Arrays]:
        counts = []

        def pick(rows: int) -> Numbers:
            counts.append(rows)
            return np.arange(1)

        batch = batches.get(step, pick)
        return counts[0], batch

    shapes = map(first_row, batches.first_steps())
    return max(shapes, key=lambda shape: shape[0] * sum(x.size for x in shape[1].values()))


class _Schedule:
    """Shuffles the batches of several groups, each of one shape, into a new order each epoch."""

    def __init__(self, batch_counts: Sequence[int], seed: int) -> None:
        self._firsts, self._seed = np.cumsum([0, *batch_counts]), seed
        self.per_epoch = sum(batch_counts)

    def first_steps(self) -> Sequence[int]:
        order = _shuffled(self.per_epoch, self._seed, 0, np.arange(self.per_epoch))
        return np.flatnonzero(np.isin(order, self._firsts[:-1])).tolist()

    def _locate(self, step: int) -> tuple[int, int, int]:
        """A step's epoch, its group, and the index of its batch within that group."""
        epoch, position = divmod(step, self.per_epoch)
        (number,) = _shuffled(self.per_epoch, self._seed, epoch, np.array([position]))
        group = int(np.searchsorted(self._firsts, number, side="right")) - 1
        return epoch, group, int(number - self._firsts[group])


def _shuffled(count: int, seed: int, epoch: int, positions: Numbers) -> Numbers:
    """Some entries of the epoch's permutation of `count` items, which is never held in memory."""
    key = int(np.random.default_rng([seed, epoch, count]).integers(2**32))
    if count < 4096:  # Grain's permutation spends its time skipping over a block of 65,536.
        return np.random.default_rng(key).permutation(count)[positions]
    with logs.root_logger_preserved():
        shuffle = grain.experimental.index_shuffle
    return np.array([shuffle(int(position), count - 1, key, 4) for position in positions], np.int64)


def _lay_out(flat: Mapping[str, np.ndarray], filled: Numbers, width: int) -> Arrays:
    """Splits joined values into zero-padded rows. `filled` says how many each row gets."""
    real = np.arange(width) < filled[:, None]
    arrays = {}
    for name, values in flat.items():
        dtype = np.float32 if values.dtype.kind == "f" else np.int32
        arrays[name] = np.zeros(real.shape + values.shape[1:], dtype)
        arrays[name][real] = values
    return arrays


def _gathered(rows: int, parts: Sequence[tuple[Numbers, Arrays]]) -> Arrays:
    """A batch from parts, each with the rows that it fills. The other rows are padding."""
    batch = {name: np.zeros((rows, *x.shape[1:]), x.dtype) for name, x in parts[0][1].items()}
    for filled, part in parts:
        for name, x in part.items():
            batch[name][filled] = x
    return batch


class ExampleBatches(_Schedule):
    """Every example once an epoch. Rows are packed only if the batch size is a count of tokens.

    An array with a value for each token is [rows, length]. One with a value for each example is
    [rows, examples, ...], where entry i belongs to the tokens with segment id i + 1.

    Given several corpora, each batch has rows of all. Their weights are shares of the tokens, or
    if the batch size is a count of examples, of those.
    """

    def __init__(
        self,
        examples: Examples | Sequence[Weighted[Examples]],
        size: BatchSize,
        context: int,
        pack: bool,
        seed: int = 0,
    ) -> None:
        corpora = examples if isinstance(examples, Sequence) else [Weighted("", None, examples)]
        self._corpora = [corpus.content for corpus in corpora]
        lengths = [corpus.lengths for corpus in self._corpora]
        sizes = [len(x) if size.examples else int(x.max(axis=1).sum()) for x in lengths]
        passes = draws.passes(corpora, sizes)
        arrange = packing.packed if pack and not size.examples else packing.padded
        self._shapes = arrange(lengths, context)
        self._orders = [Interleaving(list(map(len, buckets)), passes) for buckets in self._shapes]
        self._rows = [
            size.rows(max(buckets[0].widths), order.per_epoch)
            for buckets, order in zip(self._shapes, self._orders, strict=True)
        ]
        counts = [-(-x.per_epoch // rows) for x, rows in zip(self._orders, self._rows, strict=True)]
        super().__init__(counts, seed)
        self._row_examples = [
            max(int(np.diff(bucket.edges).max(initial=0)) for bucket in buckets)
            for buckets in self._shapes
        ]

    def get(self, step: int, pick: Pick = np.arange) -> Arrays:
        epoch, group, index = self._locate(step)
        order, size = self._orders[group], self._rows[group]
        picked = pick(size)
        positions = index * size + picked
        real = np.flatnonzero((picked < size) & (positions < order.per_epoch))
        drawn = order.draws(epoch, positions[real])
        return _gathered(len(picked), [(real[x.indices], self._read(group, x)) for x in drawn])

    def _read(self, group: int, draw: Draw) -> Arrays:
        examples, bucket = self._corpora[draw.corpus], self._shapes[group][draw.corpus]
        rows = _shuffled(len(bucket), self._seed + draw.corpus, draw.epoch, draw.positions)
        counts = bucket.edges[rows + 1] - bucket.edges[rows]
        indices = bucket.members[np.repeat(bucket.edges[rows], counts) + within(counts)]
        flat, row_of = examples.read(indices, draw.epoch), np.repeat(np.arange(len(rows)), counts)
        batch: Arrays = {}
        for side, (segments_name, names) in enumerate(examples.sides.items()):
            lengths = examples.lengths[indices, side]
            arrays = {name: flat.pop(name) for name in names}
            arrays[segments_name] = np.repeat(within(counts) + 1, lengths)
            filled = np.bincount(row_of, lengths, minlength=len(rows))
            batch |= _lay_out(arrays, filled, bucket.widths[side])
        return batch | _lay_out(flat, counts, self._row_examples[group])


def _max_documents(lengths: Numbers, context: int) -> int:
    """The most documents that a row can touch, or any number above MAX_ROW_DOCUMENTS."""
    ends = np.cumsum(lengths, dtype=np.int64)
    # A row that begins with one document's last token reaches the n-th document after it if the
    # n - 1 between them leave a token for that.
    for count in range(1, min(len(ends), MAX_ROW_DOCUMENTS + 1)):
        if (ends[count - 1 : -1] - ends[:-count]).min() > context - 2:
            return count
    return min(len(ends), MAX_ROW_DOCUMENTS + 1)


def _segment_lengths(segment_ids: Numbers, documents: int) -> Numbers:
    """The length of each document in each row. A row's first segment id may be 1 or 2."""
    numbers = np.where(segment_ids > 0, segment_ids - segment_ids[:, :1], documents)
    counts = [np.bincount(row, minlength=documents + 1)[:documents] for row in numbers]
    return np.array(counts, np.int32).reshape(len(segment_ids), documents)


class StreamBatches:
    """Documents joined end to end and cut into full rows, at other positions each epoch.

    Given several corpora, each batch has rows of all, and their weights are shares of the rows.
    """

    def __init__(
        self,
        store: Store | Sequence[Weighted[Store]],
        tokenizer: Tokenizer,
        size: BatchSize,
        context: int,
        documents: int,
        seed: int = 0,
    ) -> None:
        """`documents` is the most that one corpus has."""
        corpora = store if isinstance(store, Sequence) else [Weighted("", None, store)]
        self._stores = [corpus.content for corpus in corpora]
        # A shift leaves a short window at each end.
        self._windows = [-(-store.total // context) + 1 for store in self._stores]
        totals = [store.total for store in self._stores]
        self._order = Interleaving(self._windows, draws.passes(corpora, totals))
        self._size = size.rows(context, self._order.per_epoch)
        self.per_epoch = -(-self._order.per_epoch // self._size)
        self._tokenizer, self._context = tokenizer, context
        self._documents, self._seed = documents, seed
        self._row_documents = max(_max_documents(x.lengths[:, 0], context) for x in self._stores)

    def first_steps(self) -> Sequence[int]:
        return [0]

    def get(self, step: int, pick: Pick = np.arange) -> Arrays:
        epoch, position = divmod(step, self.per_epoch)
        picked, rows = pick(self._size), self._order.per_epoch
        # The rows are spread evenly, as a last batch of a row or two would give a noisy step.
        first, stop = (n * rows // self.per_epoch for n in (position, position + 1))
        real = np.flatnonzero(first + picked < stop)
        drawn = self._order.draws(epoch, first + picked[real])
        batch = _gathered(len(picked), [(real[x.indices], self._read(x)) for x in drawn])
        begins = batch.pop("begins")
        if self._documents > 1:  # One document needs no segment ids.
            segment_ids = np.cumsum(begins, axis=1, dtype=np.int32) + 1
            batch["segments"] = segment_ids * (batch["weights"] > 0)
            if self._row_documents <= MAX_ROW_DOCUMENTS:
                batch["segment_lengths"] = _segment_lengths(batch["segments"], self._row_documents)
        return batch

    def _read(self, draw: Draw) -> Arrays:
        store, seed = self._stores[draw.corpus], self._seed + draw.corpus
        windows = _shuffled(self._windows[draw.corpus], seed, draw.epoch, draw.positions)
        shift = np.random.default_rng([seed, draw.epoch]).integers(self._context)
        starts, stops = (
            np.clip((windows + n) * self._context - shift, 0, store.total) for n in (0, 1)
        )
        flat = read_windows(store, self._tokenizer, starts, stops - starts)
        return _lay_out(flat, stops - starts, self._context)


class RowBatches(_Schedule):
    """Every example once an epoch, each as one row that is made when a batch needs it."""

    def __init__(
        self,
        groups: Sequence[Sequence[int]],
        row: Callable[[int, int], Arrays],
        rows: int,
        seed: int = 0,
    ) -> None:
        """`row(index, epoch)` makes a row. Each group lists the examples of one shape."""
        self._groups, self._row = groups, row
        self._rows = [min(rows, len(group)) for group in groups]
        self._batch_counts = [-(-len(group) // rows) for group in groups]
        super().__init__(self._batch_counts, seed)

    def get(self, step: int, pick: Pick = np.arange) -> Arrays:
        epoch, number, index = self._locate(step)
        group = self._groups[number]
        first, stop = ((index + n) * len(group) // self._batch_counts[number] for n in (0, 1))
        positions = first + pick(self._rows[number])
        real = np.flatnonzero(positions < stop)
        chosen = _shuffled(len(group), self._seed, epoch, positions[real])
        rows = [self._row(group[i], epoch) for i in chosen] or [self._row(group[0], epoch)]
        batch = {name: np.zeros((len(positions), *x.shape), x.dtype) for name, x in rows[0].items()}
        for at, row in zip(real, rows, strict=False):
            for name, x in row.items():
                batch[name][at] = x
        return batch
