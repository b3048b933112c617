"""The text on either side of a translator: an input is prepared, and its output restored."""

import dataclasses
import logging
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from transformer_jax.data.tokenizers import sentences
from transformer_jax.data.tokenizers.tokenizer import Tokenizer

log = logging.getLogger(__name__)

PLAIN_SENTENCE = re.compile(r"[\w ,'-]*+\W*+")
"""Words with no mark between them that could end a sentence. Such a text needs no splitter."""


class Part(NamedTuple):
    """A piece of an input, such as a sentence, that is translated by itself."""

    text: str
    ids: list[int]


@dataclasses.dataclass(frozen=True)
class Splitter:
    """Every input that is translated or scored goes through `prepare`, and every output through
    `restore`."""

    tokenizer: Tokenizer
    context: int
    max_length: int
    """The most tokens of a part, which leaves room for the special tokens around it."""
    by_sentence: bool
    rules: str
    """The language whose rules tell where a sentence ends."""

    def prepare(self, texts: Mapping[int, str]) -> list[list[Part]]:
        """The parts of each numbered text. A blank text has none."""
        wholes = map(Part, texts.values(), self.tokenizer.encode_batch(texts.values()))
        return [
            self.split(number, whole) if whole.text.strip() else []
            for number, whole in zip(texts, wholes, strict=True)
        ]

    def restore(self, parts: Sequence[Part], outputs: list[str]) -> str:
        """One text from the outputs for an input's parts, or for the first few of them."""
        if len(outputs) == 1:
            return outputs[0]
        return sentences.join([(part.text, x) for part, x in zip(parts, outputs, strict=False)])

    def split(self, number: int, whole: Part) -> list[Part]:
        """The whole text, or its sentences if it is too long or the model knows only sentences."""
        fits = len(whole.ids) <= self.max_length
        if fits and (not self.by_sentence or PLAIN_SENTENCE.fullmatch(whole.text)):
            return [whole]
        pieces = sentences.split(whole.text, self.rules)
        encoded = self.tokenizer.encode_batch(map(str.strip, pieces)) if pieces[1:] else [whole.ids]
        parts = [part for piece in map(Part, pieces, encoded) for part in self._shortened(piece)]
        if not self.by_sentence or len(parts) > len(pieces):
            message = "Input %d is longer than model.context=%d tokens, and is read in %d parts."
            log.warning(message, number + 1, self.context, len(parts))
        return parts

    def _shortened(self, part: Part) -> list[Part]:
        """A sentence that is too long is halved between words, until the halves fit."""
        size = self.max_length
        if len(part.ids) <= size:
            return [part]
        if len(words := part.text.split()) < 2:
            return [Part("", part.ids[i : i + size]) for i in range(0, len(part.ids), size)]
        halves = " ".join(words[: len(words) // 2]), " ".join(words[len(words) // 2 :])
        encoded = map(Part, halves, self.tokenizer.encode_batch(halves))
        return [shorter for half in encoded for shorter in self._shortened(half)]

    def aligned(
        self, number: int, text: str, parts: list[Part], translation: str
    ) -> list[tuple[list[int], str]]:
        """Each part's ids with its sentence of the translation, or else the two texts whole."""
        if len(parts) == 1:
            return [(parts[0].ids, translation)]
        if parts and len(translated := sentences.split(translation)) == len(parts):
            return [(part.ids, x.strip()) for part, x in zip(parts, translated, strict=True)]
        if len(ids := self.tokenizer.encode(text)) <= self.max_length:
            return [(ids, translation)]
        message = "Input %d gets no score, since its source is longer than model.context=%d tokens."
        log.warning(message, number + 1, self.context)
        return []


def target_sentences(prefix: str, count: int) -> list[str]:
    """A prefix in at most `count` sentences. A space at its end belongs to the next token."""
    pieces = sentences.split(prefix) if count > 1 else [prefix]
    return [x.strip() for x in (*pieces[: count - 1], "".join(pieces[count - 1 :])) if x.strip()]
