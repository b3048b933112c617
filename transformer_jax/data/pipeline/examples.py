"""Examples as arrays of tokens, read from a token store or held in a list."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Protocol

import numpy as np
from jaxtyping import Bool, Int

from transformer_jax.data.pipeline.store import Numbers, Store, within
from transformer_jax.data.tokenizers.tokenizer import Tokenizer

Arrays = dict[str, Any]
"""NumPy arrays or scalars, by name."""
Selection = Bool[np.ndarray, "records"] | slice
"""Which records of a store become examples."""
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
        """The arrays of some examples. Those that `sides` names are joined end to end.

        Any other array has one entry for each example, such as its class.
        """


class Listed:
    """Examples in memory. Their arrays have a value for each token, apart from `per_example`."""

    def __init__(self, examples: Sequence[Arrays], per_example: Sequence[str] = ()) -> None:
        per_token = tuple(name for name in examples[0] if name not in per_example)
        self.sides = {"segments": per_token}
        self.lengths = np.array([[len(example["inputs"])] for example in examples])
        self._starts = np.cumsum(self.lengths) - self.lengths[:, 0]
        self.joined = {name: np.concatenate([e[name] for e in examples]) for name in per_token}
        self._stacked = {name: np.array([e[name] for e in examples]) for name in per_example}

    def read(self, indices: Numbers, epoch: int) -> Arrays:
        lengths = self.lengths[indices, 0]
        positions = np.repeat(self._starts[indices], lengths) + within(lengths)
        arrays = {name: values[positions] for name, values in self.joined.items()}
        return arrays | {name: values[indices] for name, values in self._stacked.items()}


def _insert(tokens: Numbers, positions: Numbers, ids: Sequence[int]) -> Numbers:
    """Inserts the same ids before each of the positions."""
    return np.insert(
        tokens, np.repeat(positions, len(ids)), np.tile(np.array(ids, int), len(positions))
    )


def _starts_of(lengths: np.ndarray) -> np.ndarray:
    return (np.cumsum(lengths, dtype=np.int64) - lengths.reshape(-1)).reshape(lengths.shape)


def _shifted(targets: Numbers, lengths: Numbers, start: int) -> Numbers:
    """The decoder's inputs: each example's targets, shifted right behind the start token."""
    return np.where(within(lengths) == 0, start, np.roll(targets, 1))


class Pairs:
    """Sources and their targets, each truncated to the context."""

    sides: ClassVar = {"source_segments": ("source",), **ONE_SIDE}

    def __init__(
        self,
        store: Store,
        tokenizer: Tokenizer,
        context: int,
        selection: Selection = ALL,
        openings: Sequence[Sequence[int]] = ((), ()),
        reverse: bool = False,
    ) -> None:
        """`openings` has the tokens that go before each source and before each target.

        With `reverse`, a record's second text is the source.
        """
        sides = slice(None, None, -1 if reverse else 1)
        lengths = store.lengths[:, sides] + np.array([len(ids) for ids in openings], np.int32)
        self.full_lengths: Numbers = lengths[selection].max(axis=1)
        self.lengths = np.minimum(lengths[selection], context)
        self._starts = _starts_of(store.lengths)[selection, sides]
        self._store, self._tokenizer, self._openings = store, tokenizer, openings

    def read(self, indices: Numbers, epoch: int) -> Arrays:
        source, targets = (self._side(indices, side) for side in range(2))
        inputs = _shifted(targets, self.lengths[indices, 1], self._tokenizer.start)
        weights = np.ones(len(targets), np.float32)
        return {"source": source, "inputs": inputs, "targets": targets, "weights": weights}

    def _side(self, indices: Numbers, side: int) -> Numbers:
        lengths = self.lengths[indices, side] - len(self._openings[side])
        tokens = self._store.read(self._starts[indices, side], lengths)
        if side == 0:  # A truncated source still needs its end token.
            tokens[np.cumsum(lengths) - 1] = self._tokenizer.end
        return _insert(tokens, _starts_of(lengths), self._openings[side])


class Answers:
    """Each prompt between `before` and `after`, and then its answer. Only the answer has weight.

    An example that is longer than the context is truncated from the left.
    """

    sides: ClassVar = ONE_SIDE

    def __init__(
        self,
        store: Store,
        before: Sequence[int],
        after: Sequence[int],
        context: int,
        selection: Selection,
    ) -> None:
        # The prompt's end token is dropped, and the first token is not a target.
        added = len(before) + len(after) - 2
        self.full_lengths: Numbers = store.lengths[selection].sum(axis=1) + added
        self.lengths = np.minimum(self.full_lengths, context)[:, None]
        self._starts, self._sizes = store.starts[selection], store.lengths[selection]
        self._store, self._before, self._after = store, before, after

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
    """Conversations. Each is stored as its ids and then a mask, which is 1 at assistant tokens.

    An example that is longer than the context is truncated from the left.
    """

    sides: ClassVar = ONE_SIDE

    def __init__(self, store: Store, context: int, selection: Selection) -> None:
        self._sizes, self._store = store.lengths[selection, 0], store
        self.full_lengths: Numbers = self._sizes - 1  # The first token is not a target.
        self.lengths = np.minimum(self.full_lengths, context)[:, None]
        self._starts = store.starts[selection] + self._sizes - self.lengths[:, 0] - 1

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
    """Reads spans of the store as targets. Each token's input is the token before it.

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
        arrays = read_windows(self._store, self._tokenizer, starts, lengths)
        del arrays["begins"]  # Each window gets a segment id of its own.
        return arrays


class MaskedWindows:
    """Windows of each document, in which 15% of the tokens, others each epoch, are predicted.

    As in BERT, of those 80% are masked, 10% are replaced at random and 10% are left as they are.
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
        # Each window has its own generator, so its masks are the same in any batch and on any host.
        draws = [
            np.random.default_rng([self._seed, epoch, i]).random((2, n))
            for i, n in zip(indices, sizes, strict=True)
        ]
        draw, random_token = np.concatenate([np.zeros((2, 0)), *draws], axis=1)
        replaced = np.where(
            draw < 0.135, (random_token * self._tokenizer.size).astype(np.int32), tokens
        )
        arrays = {
            "inputs": np.where(draw < 0.12, self._mask or 0, replaced),
            "targets": tokens,
            "weights": (draw < 0.15).astype(np.float32),
        }
        for name, values in arrays.items():
            before, after = (
                r if name == "inputs" else [0] * len(r) for r in (frame.before, frame.after)
            )
            closed = _insert(values, np.cumsum(sizes), after)
            arrays[name] = _insert(closed, _starts_of(sizes + len(after)), before)
        return arrays
