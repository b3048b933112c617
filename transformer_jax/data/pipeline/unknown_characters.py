"""Finds the characters that a vocabulary without bytes, such as T5's, lacks, and adds them."""

import logging
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np
from jaxtyping import Bool

from transformer_jax.data.formats.tables import Record
from transformer_jax.data.pipeline.store import Store
from transformer_jax.data.tokenizers.tokenizer import Tokenizer

log = logging.getLogger(__name__)

TOKENS_AT_ONCE = 2**22
MOST_NAMED = 30


def texts_with(store: Store, token: int) -> Bool[np.ndarray, "records fields"]:
    """Which of a store's texts hold a token."""
    ends = np.cumsum(store.lengths, dtype=np.int64)
    found = np.zeros(len(ends), bool)
    for start in range(0, store.total, TOKENS_AT_ONCE):
        ids = store.read(np.array([start]), np.array([min(TOKENS_AT_ONCE, store.total - start)]))
        found[np.searchsorted(ends, start + np.flatnonzero(ids == token), "right")] = True
    return found.reshape(store.lengths.shape)


def _unknown_among(tokenizer: Tokenizer, characters: Sequence[str]) -> list[str]:
    encoded = zip(characters, tokenizer.encode_batch(characters), strict=True)
    return [character for character, ids in encoded if tokenizer.unknown in ids]


def count_characters(records: Iterable[Record]) -> dict[str, int]:
    """How many texts have each character, in the form that a unigram tokenizer gives it."""
    counts: Counter[str] = Counter()
    for record in records:
        for text in record:
            counts.update(set(unicodedata.normalize("NFKC", text)))
    return counts


def with_commonest(tokenizer: Tokenizer, counts: Counter[str], free_ids: int) -> Tokenizer:
    """Adds the commonest missing characters to a tokenizer, one for each unused embedding."""
    by_count = sorted(counts, key=lambda character: (-counts[character], character))
    if not (lacking := _unknown_among(tokenizer, by_count)):
        return tokenizer
    # The tokenizer's normaliser may turn a character into another, which a token cannot help.
    beyond_help = set(_unknown_among(tokenizer.with_characters(lacking), lacking))
    gained = [character for character in lacking if character not in beyond_help][:free_ids]
    log.info("The tokenizer gains the characters %s.", gained)
    return tokenizer.with_characters(gained)


def name_some(tokenizer: Tokenizer, texts: Iterable[str]) -> list[str]:
    """The first characters in the texts that become the unknown token."""
    seen: set[str] = set()
    unknown: list[str] = []
    for text in texts:
        if new := sorted(set(text) - seen):
            seen.update(new)
            unknown += _unknown_among(tokenizer, new)
            if len(unknown) >= MOST_NAMED:
                break
    return unknown[:MOST_NAMED]
