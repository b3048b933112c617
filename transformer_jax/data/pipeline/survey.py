"""One pass over a shard, which finds its size, its digest and candidates for holding out."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from transformer_jax.data.formats import sources
from transformer_jax.data.formats.sources import Shard
from transformer_jax.data.formats.tables import Record

MOST_SOURCES = 1000
"""The most distinct sources that are held out. For documents, the limit is per shard."""
SMALL_DOCUMENT = 20_000
"""A text file of up to this many characters may be held out whole."""
DIGEST_RUN = 2**16
CHUNK_CHARACTERS = 500_000


class DataSize(NamedTuple):
    """The training data's size, as far as it can be told before it is tokenised."""

    tokens: float
    """Those that one pass predicts."""
    characters: float
    alphabet: int


class Survey(NamedTuple):
    digest: str
    """A digest of the text alone. Saved runs depend on it, so it must never change."""
    records: int
    skipped: int
    characters: int
    lowest: Sequence[Sequence[int]]
    """The smallest distinct hashes, each with the characters of a record that has it."""


def size_of(record: Record) -> int:
    return sum(map(len, record))


def survey(shard: Shard, source_hash: Callable[[Record], int], has_lines: bool = True) -> Survey:
    """Surveys a shard. `has_lines` is false for synthetic text, whose chunks never vary."""
    if not shard.running:
        return _survey_records(shard, source_hash)
    texts = (text for (text,) in shard.read())
    runs = _with_run_ends(texts) if has_lines else (x for text in texts for x in (text, None))
    return _survey_document(runs, source_hash)


def _survey_records(shard: Shard, source_hash: Callable[[Record], int]) -> Survey:
    content, lowest = hashlib.sha256(b"\0"), np.zeros((0, 2), np.int64)
    records = skipped = characters = 0
    for chunk in sources.gather(shard.read(), CHUNK_CHARACTERS, lambda r: size_of(r) + 1):
        usable = list(filter(shard.usable, chunk))
        sizes = list(map(size_of, usable))
        records, skipped = records + len(usable), skipped + len(chunk) - len(usable)
        characters += sum(sizes)
        for part in _as_bytes(usable, max(sizes, default=0) > CHUNK_CHARACTERS):
            content.update(part)
        found = np.array([list(map(source_hash, usable)), sizes], np.int64).T
        lowest = np.concatenate([lowest, found])
        lowest = lowest[np.unique(lowest[:, 0], return_index=True)[1][: MOST_SOURCES + 1]]
    return Survey(content.hexdigest(), records, skipped, characters, lowest.tolist())


def _as_bytes(records: Sequence[Record], has_long_text: bool) -> Iterator[bytes]:
    """Serialises records for a digest. The separators FE and FF never occur in UTF-8."""
    if not has_long_text:
        yield b"".join(b"\xfe".join(map(str.encode, record)) + b"\xff" for record in records)
        return
    for record in records:
        for number, text in enumerate(record, 1):
            for start in range(0, len(text), CHUNK_CHARACTERS):
                yield text[start : start + CHUNK_CHARACTERS].encode()
            yield b"\xff" if number == len(record) else b"\xfe"


def _survey_document(runs: Iterable[str | None], source_hash: Callable[[Record], int]) -> Survey:
    content, opening, characters, has_text = hashlib.sha256(b"\1"), "", 0, False
    for text in runs:
        content.update(b"\xff" if text is None else text.encode())
        if text:
            opening += text[: SMALL_DOCUMENT - len(opening)]
            characters, has_text = characters + len(text), has_text or not text.isspace()
    lowest = [(source_hash((opening,)), characters)] if has_text else []
    return Survey(content.hexdigest(), int(has_text), 0, characters, lowest)


def _with_run_ends(texts: Iterable[str]) -> Iterator[str | None]:
    """The text, with None after each run of whole lines that reaches DIGEST_RUN characters.

    So a digest does not depend on the chunks in which a file happens to be read.
    """
    size = 0
    for text in texts:
        start = 0
        while stop := text.find("\n", start + max(DIGEST_RUN - size - 1, 0)) + 1:
            yield from (text[start:stop], None)
            start, size = stop, 0
        size += len(text) - start
        yield text[start:]
    if size:
        yield None
