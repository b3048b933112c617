"""Tokenised text as one long stream of ids, in memory or in a cache's files."""

import functools
import io
import itertools
from collections.abc import Sequence
from typing import Protocol

import numpy as np
from jaxtyping import Int

from transformer_jax.data.formats.tables import Record
from transformer_jax.data.io.cache import Cache
from transformer_jax.data.pipeline.token_stream import RecordEncoder
from transformer_jax.data.tokenizers.tokenizer import Tokenizer
from transformer_jax.errors import UserError

Numbers = Int[np.ndarray, "n"]


class Store(Protocol):
    """Records one after the other. Each text of a record ends with the end token."""

    total: int

    @property
    def lengths(self) -> Int[np.ndarray, "records fields"]: ...

    @property
    def starts(self) -> Int[np.ndarray, "records"]:
        """Where each record begins in the stream."""

    def read(self, starts: Numbers, lengths: Numbers) -> Int[np.ndarray, "tokens"]:
        """Reads spans of the stream, and concatenates them."""


def within(lengths: Numbers) -> Int[np.ndarray, "total"]:
    """Concatenates `arange(n)` for each length `n`."""
    return np.arange(lengths.sum()) - np.repeat(np.cumsum(lengths) - lengths, lengths)


def _record_starts(lengths: Int[np.ndarray, "records fields"]) -> Int[np.ndarray, "records"]:
    sizes = lengths.sum(axis=1, dtype=np.int64)
    return np.cumsum(sizes) - sizes


class MemoryStore:
    def __init__(
        self,
        records: Sequence[Record],
        tokenizer: Tokenizer,
        encoder: type[RecordEncoder] = RecordEncoder,
    ) -> None:
        encoded = encoder(tokenizer)(records)
        self.tokens, self.lengths = encoded.tokens.astype(np.int32), encoded.lengths
        self.total, self.starts = len(self.tokens), _record_starts(self.lengths)

    def read(self, starts: Numbers, lengths: Numbers) -> Int[np.ndarray, "tokens"]:
        return self.tokens[np.repeat(starts, lengths) + within(lengths)]


class FileStore:
    """Reads just the spans that a batch needs, so memory does not grow with the corpus."""

    def __init__(self, cache: Cache, sizes: Sequence[tuple[str, int]], dtype: np.dtype) -> None:
        """`sizes` has each shard's name in the folder, and its number of tokens."""
        self._cache, self._folder, self._dtype = cache, cache.folder, dtype
        self._names = [name for name, size in sizes if size]
        self._edges = np.cumsum([0, *(size for _, size in sizes if size)]).tolist()
        self.total = self._edges[-1]

    @functools.cached_property
    def lengths(self) -> Int[np.ndarray, "records fields"]:
        stored = (self._cache.get(f"{name}.lengths") or b"" for name in self._names)
        try:
            return np.concatenate([np.load(io.BytesIO(part)) for part in stored])
        except EOFError as error:
            raise self._damaged(error) from error

    @functools.cached_property
    def starts(self) -> Int[np.ndarray, "records"]:
        return _record_starts(self.lengths)

    def read(self, starts: Numbers, lengths: Numbers) -> Int[np.ndarray, "tokens"]:
        spans = []
        shards = np.searchsorted(self._edges, starts, side="right") - 1
        for shard, start, stop in np.stack([shards, starts, starts + lengths], axis=1).tolist():
            while start < stop:  # A span may run on into the next shard.
                base, end = self._edges[shard], min(stop, self._edges[shard + 1])
                first, last = (
                    (position - base) * self._dtype.itemsize for position in (start, end)
                )
                spans.append((self._folder.fs_path(f"{self._names[shard]}.tokens"), first, last))
                shard, start = shard + 1, end
        try:
            tokens = np.frombuffer(b"".join(self._fetch(spans)), self._dtype)
            return tokens.astype(np.int32).reshape(lengths.sum())
        except (OSError, ValueError) as error:
            raise self._damaged(error) from error

    def _damaged(self, error: Exception) -> UserError:
        return UserError(
            f"The tokenised data in {self._folder} is damaged or out of reach ({error}). "
            "The same command will make it again."
        )

    def _fetch(self, spans: list[tuple[str, int, int]]) -> list[bytes]:
        if spans and not self._folder.local:
            paths, firsts, lasts = map(list, zip(*spans, strict=True))
            return list(self._folder.fs.cat_ranges(paths, firsts, lasts, on_error="raise"))
        found = {}
        for path, group in itertools.groupby(sorted(spans), key=lambda span: span[0]):
            with open(path, "rb", buffering=0) as file:
                for span in group:
                    file.seek(span[1])
                    found[span] = file.read(span[2] - span[1])
        return [found[span] for span in spans]
