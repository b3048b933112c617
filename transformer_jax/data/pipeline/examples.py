"""Examples as arrays: cut from a store of tokens, or kept in a list."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Protocol

import numpy as np
from jaxtyping import Bool, Int

from transformer_jax.data.pipeline.store import Numbers, Store, within
from transformer_jax.data.tokenizers.tokenizer import Tokenizer

Arrays = dict[str, Any]
"""NumPy's arrays or scalars."""
Kept = Bool[np.ndarray, "records"] | slice
"""The records of a store that become examples."""
ALL = slice(None)
ONE_SIDE = {"segments": ("inputs", "targets", "weights")}


class Examples(Protocol):
    """Examples with one or more sides, such as a source and a target, each of its own length."""

    @property
    def sides(self) -> Mapping[str, tuple[str, ...]]:
        """For each side, the name of its segment ids, and the names of its arrays."""

    @property
    def lengths(self) -> Int[np.ndarray, "examples sides"]: ...

    def read(self, indices: Numbers, epoch: int) -> Arrays:
        """Each array of the given examples, joined end to end."""


class Listed:
    """Examples in memory, each a few sequences of one length."""

    def __init__(self, examples: Sequence[Mapping[str, Any]]) -> None:
        self.sides = {"segments": tuple(examples[0])}
        self.lengths = np.array([[len(example["inputs"])] for example in examples])
        self._starts = np.cumsum(self.lengths) - self.lengths[:, 0]
        self.joined = {name: np.concatenate([e[name] for e in examples]) for name in examples[0]}

    def read(self, indices: Numbers, epoch: int) -> Arrays:
        lengths = self.lengths[indices, 0]
        places = np.repeat(self._starts[indices], lengths) + within(lengths)
        return {name: values[places] for name, values in self.joined.items()}


def _insert(tokens: Numbers, places: Numbers, run: Sequence[int]) -> Numbers:
    """The same run of tokens before each of the places."""
    return np.insert(tokens, np.repeat(places, len(run)), np.tile(np.array(run, int), len(places)))


def _starts_of(lengths: np.ndarray) -> np.ndarray:
    return (np.cumsum(lengths, dtype=np.int64) - lengths.reshape(-1)).reshape(lengths.shape)


def _shifted(targets: Numbers, lengths: Numbers, start: int) -> Numbers:
    return np.where(within(lengths) == 0, start, np.roll(targets, 1))


class Pairs:
    """The `kept` sources and their targets, cut to the context."""

    sides: ClassVar = {"source_segments": ("source",), **ONE_SIDE}

    def __init__(
        self,
        store: Store,
        tokenizer: Tokenizer,
        context: int,
        kept: Kept = ALL,
        openings: Sequence[Sequence[int]] = ((), ()),
    ) -> None:
        """`openings` has the tokens that go before each source and before each target."""
        lengths = store.lengths + np.array([len(run) for run in openings], np.int32)
        self.lengths, self._starts = (
            np.minimum(lengths[kept], context),
            _starts_of(store.lengths)[kept],
        )
        self._store, self._tokenizer, self._openings = store, tokenizer, openings

    def read(self, indices: Numbers, epoch: int) -> Arrays:
        source, targets = (self._side(indices, side) for side in range(2))
        inputs = _shifted(targets, self.lengths[indices, 1], self._tokenizer.start)
        weights = np.ones(len(targets), np.float32)
        return {"source": source, "inputs": inputs, "targets": targets, "weights": weights}

    def _side(self, indices: Numbers, side: int) -> Numbers:
        own = self.lengths[indices, side] - len(self._openings[side])
        tokens = self._store.read(self._starts[indices, side], own)
        if side == 0:  # A source that was cut still ends as every source does.
            tokens[np.cumsum(own) - 1] = self._tokenizer.end
        return _insert(tokens, _starts_of(own), self._openings[side])


class Answers:
    """Each prompt, between two runs of tokens, and then its answer, which alone has weight.

    One that is longer than the context loses its start.
    """

    sides: ClassVar = ONE_SIDE

    def __init__(
        self, store: Store, before: Sequence[int], after: Sequence[int], context: int, kept: Kept
    ) -> None:
        self.lengths = np.minimum(self.whole_lengths(store, before, after)[kept], context)[:, None]
        self._starts, self._sizes = store.starts[kept], store.lengths[kept]
        self._store, self._before, self._after = store, before, after

    @staticmethod
    def whole_lengths(store: Store, before: Sequence[int], after: Sequence[int]) -> Numbers:
        """The prompt's end token is dropped, and the first token is no target."""
        return store.lengths.sum(axis=1) + len(before) + len(after) - 2

    def read(self, indices: Numbers, epoch: int) -> Arrays:
        sizes = self._sizes[indices]
        joined = self._store.read(self._starts[indices], sizes.sum(axis=1))
        texts = np.split(joined, np.cumsum(sizes))
        arrays: dict[str, list[Any]] = {"inputs": [], "targets": [], "weights": []}
        for prompt, answer, (length,) in zip(
            texts[::2], texts[1::2], self.lengths[indices], strict=False
        ):
            ids = [*self._before, *prompt[:-1], *self._after, *answer][-length - 1 :]
            arrays["inputs"] += ids[:-1]
            arrays["targets"] += ids[1:]
            arrays["weights"] += list(np.arange(length) >= length - len(answer))
        return {
            k: np.array(v, np.float32 if k == "weights" else np.int32) for k, v in arrays.items()
        }


class Turns:
    """Conversations, stored as their ids and then as many marks, 1 where the assistant speaks.

    One that is longer than the context loses its start.
    """

    sides: ClassVar = ONE_SIDE

    def __init__(self, store: Store, context: int, kept: Kept) -> None:
        self.lengths = np.minimum(self.whole_lengths(store)[kept], context)[:, None]
        self._sizes, self._store = store.lengths[kept, 0], store
        self._starts = store.starts[kept] + self._sizes - self.lengths[:, 0] - 1

    @staticmethod
    def whole_lengths(store: Store) -> Numbers:
        """The first token is no target."""
        return store.lengths[:, 0] - 1

    def read(self, indices: Numbers, epoch: int) -> Arrays:
        starts, lengths = self._starts[indices], self.lengths[indices, 0]
        ids = self._store.read(starts, lengths + 1)
        marks = self._store.read(starts + self._sizes[indices] + 1, lengths)
        is_target = within(lengths + 1) > 0
        return {
            "inputs": np.roll(ids, 1)[is_target],
            "targets": ids[is_target],
            "weights": marks.astype(np.float32),
        }


def read_windows(store: Store, tokenizer: Tokenizer, starts: Numbers, lengths: Numbers) -> Arrays:
    """Spans of the stream as targets, each token with the one before it as its input.

    `begins` marks each document's first token, whose input is the start token.
    """
    before = (starts > 0) & (lengths > 0)
    tokens = store.read(starts - before, lengths + before)
    is_target = within(lengths + before) >= np.repeat(before, lengths + before)
    targets = tokens[is_target]
    inputs = np.roll(tokens, 1)[is_target]
    positions = np.repeat(starts, lengths) + within(lengths)
    if tokenizer.reads_special_tokens:  # The end token may also stand within a document.
        begins = store.starts[np.searchsorted(store.starts, positions, "right") - 1] == positions
    else:
        begins = (inputs == tokenizer.end) | (positions == 0)
    return {
        "inputs": np.where(begins, tokenizer.start, inputs),
        "targets": targets,
        "weights": np.ones(len(targets), np.float32),
        "begins": begins,
    }


def _windows(store: Store, size: int, dropped: int = 0) -> tuple[Numbers, Numbers]:
    """The starts and lengths of each document's windows, without its last `dropped` tokens."""
    sizes = store.lengths[:, 0].astype(np.int64) - dropped
    counts = -(-sizes // size)
    offsets = within(counts) * size
    starts = np.repeat(_starts_of(sizes + dropped), counts) + offsets
    return starts, np.minimum(np.repeat(sizes, counts) - offsets, size)


class Windows:
    """Each document by itself, cut into windows of the context."""

    sides: ClassVar = ONE_SIDE

    def __init__(self, store: Store, tokenizer: Tokenizer, context: int) -> None:
        self._starts, lengths = _windows(store, context)
        self.lengths, self._store, self._tokenizer = lengths[:, None], store, tokenizer

    def read(self, indices: Numbers, epoch: int) -> Arrays:
        starts, lengths = self._starts[indices], self.lengths[indices, 0]
        return read_windows(self._store, self._tokenizer, starts, lengths)


class MaskedWindows:
    """Windows of each document, framed, in which 15% of the tokens are to be told, new each epoch.

    As in BERT, of those 80% are hidden, 10% are replaced at random and 10% are left as they are.
    """

    sides: ClassVar = ONE_SIDE

    def __init__(self, store: Store, tokenizer: Tokenizer, context: int, seed: int = 0) -> None:
        extra = len(tokenizer.frame([])[0])
        self._starts, self._sizes = _windows(store, max(context - extra, 1), dropped=1)
        self.lengths = self._sizes[:, None] + extra
        self._store, self._tokenizer, self._seed = store, tokenizer, seed
        self._mask = tokenizer.role("mask_token")

    def read(self, indices: Numbers, epoch: int) -> Arrays:
        sizes, frame = self._sizes[indices], self._tokenizer.frame
        tokens = self._store.read(self._starts[indices], sizes)
        # Each window draws by itself, so its masks are the same in any batch and on any host.
        draws = [
            np.random.default_rng([self._seed, epoch, i]).random((2, n))
            for i, n in zip(indices, sizes, strict=True)
        ]
        luck, other = np.concatenate([np.zeros((2, 0)), *draws], axis=1)
        replaced = np.where(luck < 0.135, (other * self._tokenizer.size).astype(np.int32), tokens)
        arrays = {
            "inputs": np.where(luck < 0.12, self._mask or 0, replaced),
            "targets": tokens,
            "weights": (luck < 0.15).astype(np.float32),
        }
        for name, values in arrays.items():
            before, after = (
                r if name == "inputs" else [0] * len(r) for r in (frame.before, frame.after)
            )
            closed = _insert(values, np.cumsum(sizes), after)
            arrays[name] = _insert(closed, _starts_of(sizes + len(after)), before)
        return arrays
