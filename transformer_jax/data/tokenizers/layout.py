"""Cuts a document into the sentences that are translated, and the layout that is kept."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import regex

from transformer_jax.data.tokenizers import sentences, spans
from transformer_jax.data.tokenizers.spans import Kind

_WRAPPED = regex.compile(r"(?<=[\w,;] *)\r?\n *(?=\p{Ll})")
"""A line break within a sentence."""
_BREAK = regex.compile(
    rf"{_WRAPPED.pattern}(*SKIP)(*FAIL)|([\n\r\t{Kind.BLOCK}]+|(?<=[.!?。]{Kind.CLOSING}+) +)"
)
_OPENING = regex.compile(r"\s*+(?:(?:[-*+•>]|#{1,6}|\d{1,2}[.)]) ++)*+")
"""Indentation, and the signs of a list, a heading or a quotation."""
_TAGS = regex.compile(rf"(?s)({Kind.OPENING}*+)(.*?)({Kind.CLOSING}*+)")


class Piece(NamedTuple):
    before: str
    """What stands between it and the sentence before it."""
    sentence: str


def pieces(text: str, language: str) -> tuple[list[Piece], str]:
    """The sentences of a text whose spans are marked, and what follows the last."""
    found = []
    kept: list[str] = []
    for part, is_sentence in _parts(text, language):
        if is_sentence and any(map(str.isalpha, part)):
            found.append(Piece("".join(kept), part))
            kept.clear()
        else:
            kept.append(part)
    return found, "".join(kept)


def _parts(text: str, language: str) -> Iterator[tuple[str, bool]]:
    for line, line_break in itertools.zip_longest(*[iter(_BREAK.split(text))] * 2, fillvalue=""):
        opening = _OPENING.match(line)[0]
        yield opening, False
        for sentence in sentences.split(line[len(opening) :], language):
            words = sentence.rstrip()
            before, inner, after = _TAGS.fullmatch(words).groups()
            if not _is_balanced(inner):
                before, inner, after = "", words, ""
            yield from ((before, False), (inner, True), (after + sentence[len(words) :], False))
        yield line_break, False


def _is_balanced(text: str) -> bool:
    steps = ((mark == Kind.OPENING) - (mark == Kind.CLOSING) for mark in spans.MARK.findall(text))
    depths = [0, *itertools.accumulate(steps)]
    return min(depths) == depths[-1] == 0


def unwrapped(sentence: str) -> str:
    return str(_WRAPPED.sub(" ", sentence))


def wrapped_like(output: str, sentence: str) -> str:
    """A translation with its sentence's line breaks, at the spaces nearest to where they were."""
    for line_break in _WRAPPED.finditer(sentence):
        if spaces := [space.start() for space in regex.finditer(r"(?<=\S) (?=\S)", output)]:
            share = line_break.start() / len(sentence)
            at = min(spaces, key=lambda space: abs(space - share * len(output)))
            output = output[:at] + line_break[0] + output[at + 1 :]
    return output
