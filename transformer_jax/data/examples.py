"""Examples for next-token prediction, cut from a store of tokens."""

from collections.abc import Mapping
from typing import ClassVar, Protocol

import numpy as np
from jaxtyping import Int

from transformer_jax.data.store import Numbers, Store, within
from transformer_jax.data.tokenizer import Tokenizer

Arrays = dict[str, np.ndarray]


class Examples(Protocol):
    """Examples with one or more sides, such as a source and a target, each of its own length."""

    @property
    def sides(self) -> Mapping[str, tuple[str, ...]]:
        """For each side, the name of its segment ids, and the names of its arrays."""

    @property
    def lengths(self) -> Int[np.ndarray, "examples sides"]: ...

    def read(self, indices: Numbers) -> Arrays:
        """Each array of the given examples, joined end to end."""


class Pairs:
    """Sources and their targets. Any beyond the context are cut to it, or else left out."""

    sides: ClassVar = {"source_segments": ("source",), "segments": ("inputs", "targets", "weights")}

    def __init__(self, store: Store, tokenizer: Tokenizer, context: int, *, cut: bool) -> None:
        lengths = store.lengths
        starts = (np.cumsum(lengths, dtype=np.int64) - lengths.reshape(-1)).reshape(-1, 2)
        fits = lengths.max(axis=1) <= context
        self.too_long = int(np.sum(~fits))
        kept = slice(None) if cut or not self.too_long else fits
        self.lengths, self._starts = np.minimum(lengths[kept], context), starts[kept]
        self._store, self._start = store, tokenizer.start

    def read(self, indices: Numbers) -> Arrays:
        starts, lengths = self._starts[indices], self.lengths[indices]
        source, targets = (self._store.read(starts[:, i], lengths[:, i]) for i in range(2))
        inputs = np.where(within(lengths[:, 1]) == 0, self._start, np.roll(targets, 1))
        weights = np.ones(len(targets), np.float32)
        return {"source": source, "inputs": inputs, "targets": targets, "weights": weights}


def read_windows(store: Store, tokenizer: Tokenizer, starts: Numbers, lengths: Numbers) -> Arrays:
    """Spans of the stream as targets, each token with the one before it as its input.

    `begins` marks each document's first token, whose input is the start token.
    """
    before = (starts > 0) & (lengths > 0)
    tokens = store.read(starts - before, lengths + before)
    is_target = within(lengths + before) >= np.repeat(before, lengths + before)
    targets = tokens[is_target]
    inputs = np.roll(tokens, 1)[is_target]
    begins = (inputs == tokenizer.end) | (np.repeat(starts, lengths) + within(lengths) == 0)
    return {
        "inputs": np.where(begins, tokenizer.start, inputs),
        "targets": targets,
        "weights": np.ones(len(targets), np.float32),
        "begins": begins,
    }


class Windows:
    """Each document by itself, cut into windows of the context."""

    sides: ClassVar = {"segments": ("inputs", "targets", "weights")}

    def __init__(self, store: Store, tokenizer: Tokenizer, context: int) -> None:
        sizes = store.lengths[:, 0].astype(np.int64)
        counts = -(-sizes // context)
        offsets = within(counts) * context
        self._starts = np.repeat(np.cumsum(sizes) - sizes, counts) + offsets
        self.lengths = np.minimum(np.repeat(sizes, counts) - offsets, context)[:, None]
        self._store, self._tokenizer = store, tokenizer

    def read(self, indices: Numbers) -> Arrays:
        starts, lengths = self._starts[indices], self.lengths[indices, 0]
        return read_windows(self._store, self._tokenizer, starts, lengths)
