"""Turns records into a stream of ids, in bounded memory however long a text is."""

import array
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import regex
from jaxtyping import Int

from transformer_jax.data.formats.tables import Record
from transformer_jax.data.io.files import digest
from transformer_jax.data.tokenizers.tokenizer import Tokenizer

CHUNK_CHARACTERS = 2**16
LONG_TEXT = 4 * CHUNK_CHARACTERS
"""A longer text is tokenised in pieces, as a tokenizer needs many bytes for each character."""
CHUNKS_AT_ONCE = 8
LAST_BOUNDARY = regex.compile(r"(?r)(?<=\w)(?= \w)|(?<=\S\n)(?=\S)")
"""Finds the last position that no token spans: between two words, or at the start of a line."""


class Encoded(NamedTuple):
    tokens: Int[np.ndarray, "tokens"]
    lengths: Int[np.ndarray, "records fields"]


def storage_type(tokenizer: Tokenizer) -> np.dtype:
    return np.dtype("<u2" if tokenizer.size <= 2**16 else "<u4")


class RecordEncoder:
    """Gives each text of a record its ids, and then the end token."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer

    @property
    def stamp(self) -> str:
        """Changes whenever the ids of a record would."""
        tokenizer = self.tokenizer
        return digest(tokenizer.description, tokenizer.end, tokenizer.reads_special_tokens)

    def __call__(self, records: Sequence[Record]) -> Encoded:
        sides, dtype = (self.tokenizer, self.tokenizer.for_targets()), storage_type(self.tokenizer)
        short = [
            iter(tokenizer.encode_batch(text for text in texts if len(text) <= LONG_TEXT))
            for tokenizer, texts in zip(sides, zip(*records, strict=True), strict=False)
        ]
        tokens, ends = array.array(dtype.char), [0]
        for side, text in itertools.chain.from_iterable(map(enumerate, records)):
            if len(text) <= LONG_TEXT:
                tokens.fromlist(next(short[side]))
            else:
                for ids in encode_document(sides[side], [text]):
                    tokens.fromlist(ids)
            tokens.append(self.tokenizer.end)
            ends.append(len(tokens))
        return Encoded(np.frombuffer(tokens, dtype), np.diff(ends).reshape(len(records), -1))


def chunks(texts: Iterable[str]) -> Iterator[str]:
    """Joins the texts and cuts them into chunks of bounded size, between tokens if possible."""
    rest = ""
    for text in texts:
        text, start = rest + text, 0
        while len(text) - start > CHUNK_CHARACTERS:
            limit = start + CHUNK_CHARACTERS
            boundary = LAST_BOUNDARY.search(text, start + 1, limit)
            stop = boundary.start() if boundary else limit
            yield text[start:stop]
            start = stop
        rest = text[start:]
    if rest:
        yield rest


def encode_document(tokenizer: Tokenizer, texts: Iterable[str]) -> Iterator[list[int]]:
    """Yields the ids of the joined texts, chunk by chunk.

    Many tokenizers add a space at the start of a text. So each later chunk is encoded after a short
    prefix, whose ids are then dropped.
    """
    numbered = enumerate(chunks(texts))
    while group := list(itertools.islice(numbered, CHUNKS_AT_ONCE)):
        lead_ins = ["" if i == 0 else "a" if chunk[0] == " " else "\n" for i, chunk in group]
        joined = (lead_in + chunk for lead_in, (_, chunk) in zip(lead_ins, group, strict=True))
        for (_, chunk), dropped, ids in zip(
            group, tokenizer.encode_batch(lead_ins), tokenizer.encode_batch(joined), strict=True
        ):
            stayed_apart = ids[: len(dropped)] == dropped
            yield ids[len(dropped) :] if stayed_apart else tokenizer.encode(chunk)
