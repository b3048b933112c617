"""Finds each token's character span in its text, which tokenizers 1.x does not report."""

import functools
import unicodedata
from collections.abc import Sequence

from transformer_jax.data.tokenizers.tokenizer import Tokenizer

Span = tuple[int, int]


@functools.cache
def _fold(character: str) -> str:
    """Removes what a tokenizer's normaliser might: case, accents and spaces."""
    parts = unicodedata.normalize("NFKD", character.casefold()).casefold()
    return "".join(part for part in parts if unicodedata.category(part)[0] not in "MZC")


@functools.lru_cache(maxsize=2**17)
def _surface(tokenizer: Tokenizer, token: int) -> str | None:
    """A token's folded text, or None for an unknown word or a part of a character."""
    surface = tokenizer.decode([token])
    if token in tokenizer.special.values() or "\ufffd" in surface:
        return None
    return "".join(map(_fold, surface.removeprefix("##") or surface))


def token_spans(tokenizer: Tokenizer, text: str, ids: Sequence[int]) -> list[Span]:
    """Matches the tokens against the text in order. Unmatched ones share the gap that is left."""
    folded = "".join(map(_fold, text))
    owner = [index for index, character in enumerate(text) for _ in _fold(character)]

    def span(first: int, stop: int) -> Span:
        start = owner[first] if first < len(owner) else len(text)
        end = owner[stop - 1] + 1 if stop > first else start
        while start < end < len(text) and unicodedata.category(text[end])[0] == "M":
            end += 1
        return start, end

    spans: list[Span] = []
    position = unread = 0
    for token in ids:
        surface = _surface(tokenizer, token)
        found = (
            folded.find(surface, position, position + len(surface) + 200 * unread)
            if surface
            else position
        )
        if (
            unread and surface and found == position
        ):  # The gap is rarely empty, so look further first.
            further = folded.find(surface, position + 1, position + len(surface) + 1)
            found = max(found, further)
        if surface is None or found < 0 or (unread and not surface):
            unread += 1
            continue
        spans += [span(position, found)] * unread + [span(found, found + len(surface))]
        position, unread = found + len(surface), 0
    return spans + [span(position, len(folded))] * unread
