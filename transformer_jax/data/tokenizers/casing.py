"""Gives text in capitals the case that the model was trained on, by what its vocabulary spells."""

from collections.abc import Sequence
from typing import Literal

import regex

from transformer_jax.data.tokenizers.tokenizer import Tokenizer

Case = Literal["sentence", "lower"]
"""Whether the training sentences begin with a capital."""
WORD = regex.compile(r"(?<![\p{L}\p{M}]|\p{L}['’])\p{L}[\p{L}\p{M}]*")
"""A word, without an ending such as the s of "it's"."""
MOST_IN_CAPITALS = 0.05
"""With a larger share of its sentences in capitals, a corpus teaches them by itself."""
LONG_WORD = 4
"""A shorter word in capitals is more likely an acronym than stressed."""
_UNUSUAL = regex.compile(rf"\p{{Lu}}{{2}}|\p{{Lu}}\p{{Ll}}{{{LONG_WORD - 1},}}+\W++\p{{Lu}}")


def usual_case(texts: Sequence[str]) -> Case | None:
    if sum(map(is_in_capitals, texts)) > MOST_IN_CAPITALS * len(texts):
        return None
    firsts = [match[0][0] for match in map(WORD.search, texts) if match]
    return "sentence" if sum(map(str.isupper, firsts)) > len(firsts) / 2 else "lower"


def is_in_capitals(text: str) -> bool:
    return text.isupper() and sum(map(str.isupper, text)) > 1


def in_usual_case(text: str, tokenizer: Tokenizer, case: Case) -> str:
    """A sentence without the capitals of shouting, of a heading or of a stressed word."""
    if is_in_capitals(text):
        text = WORD.sub(lambda word: _likeliest(word[0].upper(), tokenizer), text.lower())
    elif _UNUSUAL.search(text):
        long_words = [word for word in WORD.findall(text) if len(word) >= LONG_WORD]
        is_heading = len(long_words) > 2 and all(word[0].isupper() for word in long_words)

        def lowered(match: regex.Match[str]) -> str:
            word: str = match[0]
            if is_heading or (word.isupper() and len(word) >= LONG_WORD):
                likeliest = _likeliest(word.upper(), tokenizer)
                return likeliest if len(tokenizer.encode(likeliest)) == 1 else word
            return word

        starts_in_lower_case, text = text[:1].islower(), WORD.sub(lowered, text)
        if starts_in_lower_case:
            return text
    else:
        return text
    if case == "lower":
        return text
    return regex.sub(r"^[\p{P}\s]*+\p{Ll}", lambda start: start[0].upper(), text)


def _likeliest(word: str, tokenizer: Tokenizer) -> str:
    """The spelling with the fewest tokens. Among equals, commoner tokens have lower ids."""
    if word == "I":  # As a token, "i" is commoner, since it begins other words.
        return word
    spellings = word.lower(), word.capitalize(), word
    costs = [(len(ids), max(ids) * (len(ids) == 1)) for ids in tokenizer.encode_batch(spellings)]
    return spellings[costs.index(min(costs))]
