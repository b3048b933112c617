"""Random tokens for benchmarks. Each id is one character, so they are read as any text is."""

from collections.abc import Iterator

import numpy as np

from transformer_jax.data.formats.tables import Record
from transformer_jax.data.tokenizers.bpe import RESERVED

VOCABULARY = 32_000
TOKENS = 2**20
HOLDOUT = 0.001
SENTENCE = 31
"""With its end token, a side of a pair has 32 tokens."""


def alphabet(vocabulary: int | None) -> list[str]:
    return [chr(0x10000 + i) for i in range((vocabulary or VOCABULARY) - len(RESERVED))]


def records(vocabulary: int | None, fields: int) -> Iterator[Record]:
    length = SENTENCE if fields > 1 else 2**16
    shape = TOKENS // length // fields, fields, length
    letters = np.random.default_rng(0).choice(alphabet(vocabulary), shape)
    return (tuple("".join(side) for side in record) for record in letters.tolist())
