"""Tokenised text as one long stream of ids, in memory or in a cache's files."""

import functools
import io
import itertools
from collections.abc import Sequence
from typing import Protocol

import numpy as np
from jaxtyping import Int

from transformer_jax.data.tables import Record
from transformer_jax.data.tokenizer import Tokenizer
from transformer_jax.errors import UserError
from transformer_jax.storage import Folder

Numbers = Int[np.ndarray, "n"]


class Store(Protocol):
    """Records one after the other. Each text of a record ends with the end token."""

    total: int

    @property
    def lengths(self) -> Int[np.ndarray, "records fields"]: ...

    def read(self, starts: Numbers, lengths: Numbers) -> Int[np.ndarray, "tokens"]:
        """Spans of the stream, joined."""


def within(lengths: Numbers) -> Int[np.ndarray, "total"]:
    """0, 1, ... for each length in turn."""
    return np.arange(lengths.sum()) - np.repeat(np.cumsum(lengths) - lengths, lengths)


class MemoryStore:
    def __init__(self, records: Sequence[Record], tokenizer: Tokenizer) -> None:
        texts = tokenizer.encode_batch([text for record in records for text in record])
        for ids in texts:
            ids.append(tokenizer.end)
        self.lengths = np.array([len(ids) for ids in texts]).reshape(len(records), -1)
        self.total = int(self.lengths.sum())
        self.tokens = np.fromiter(itertools.chain.from_iterable(texts), np.int32, self.total)

    def read(self, starts: Numbers, lengths: Numbers) -> Int[np.ndarray, "tokens"]:
        return self.tokens[np.repeat(starts, lengths) + within(lengths)]


def storage_type(tokenizer: Tokenizer) -> np.dtype:
    return np.dtype("<u2" if tokenizer.size <= 2**16 else "<u4")


class FileStore:
    """Reads just the spans that a batch needs, so memory does not grow with the corpus."""

    def __init__(self, folder: Folder, sizes: Sequence[tuple[str, int]], dtype: np.dtype) -> None:
        """`sizes` has each shard's name in the folder, and its number of tokens."""
        self._folder, self._dtype = folder, dtype
        self._names = [name for name, size in sizes if size]
        self._edges = np.cumsum([0, *(size for _, size in sizes if size)]).tolist()
        self.total = self._edges[-1]

    @functools.cached_property
    def lengths(self) -> Int[np.ndarray, "records fields"]:
        stored = (self._folder.read(f"{name}.lengths") for name in self._names)
        return np.concatenate([np.load(io.BytesIO(part)) for part in stored])

    def read(self, starts: Numbers, lengths: Numbers) -> Int[np.ndarray, "tokens"]:
        spans = []
        shards = np.searchsorted(self._edges, starts, side="right") - 1
        for shard, start, stop in np.stack([shards, starts, starts + lengths], axis=1).tolist():
            while start < stop:  # A span may run on into the next shard.
                base, end = self._edges[shard], min(stop, self._edges[shard + 1])
                first, last = ((place - base) * self._dtype.itemsize for place in (start, end))
                spans.append((self._folder.path(f"{self._names[shard]}.tokens"), first, last))
                shard, start = shard + 1, end
        try:
            tokens = np.frombuffer(b"".join(self._fetch(spans)), self._dtype)
            return tokens.astype(np.int32).reshape(lengths.sum())
        except (OSError, ValueError) as error:
            raise UserError(
                f"The tokenised data in {self._folder} is damaged or out of reach ({error}). "
                "Delete that folder, and the same command will fill it again."
            ) from error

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
