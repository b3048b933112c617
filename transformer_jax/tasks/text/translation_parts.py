"""The text on either side of a translator: an input is prepared, and its output restored."""

import dataclasses
import functools
import itertools
import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import regex

from transformer_jax.data.pipeline.copying import has_placeholders
from transformer_jax.data.tokenizers import casing, digits, layout, sentences, spans
from transformer_jax.data.tokenizers.casing import Case
from transformer_jax.data.tokenizers.layout import Piece
from transformer_jax.data.tokenizers.scripts import FULL_WIDTH
from transformer_jax.data.tokenizers.spans import PLACEHOLDERS, Span
from transformer_jax.data.tokenizers.tokenizer import Tokenizer
from transformer_jax.tasks.text.glossary import Glossary

log = logging.getLogger(__name__)

PLAIN_SENTENCE = regex.compile(r"\p{L}[\w ,'-]*+(?<! )[.!?]?")
"""Words with nothing between them that could end a sentence or begin a span."""


@dataclasses.dataclass(slots=True)
class Part:
    """A piece of an input, such as a sentence, that is translated by itself."""

    before: str
    """The layout between it and the part before it."""
    sentence: str
    """As the input has it, with a mark for each span."""
    spans: Sequence[Span]
    text: str
    """As the model reads it."""
    ids: Sequence[int] = ()


class Document(NamedTuple):
    parts: list[Part]
    ending: str = ""
    """The layout after the last part."""


@dataclasses.dataclass(frozen=True)
class Splitter:
    """Every input goes through `prepare`, and every output through `restore`."""

    tokenizer: Tokenizer
    context: int
    max_length: int
    """The most tokens of a part, which leaves room for the special tokens around it."""
    by_sentence: bool
    rules: str
    """The language whose rules tell where a sentence ends."""
    protects: bool = False
    glossary: Glossary | None = None
    case: Case | None = None
    """That of the training sources. Without it, capitals are read as they are."""

    def prepare(self, texts: Mapping[int, str]) -> list[Document]:
        """The parts of each numbered text. A blank text has none."""
        documents = [self._document(text, self.by_sentence) for text in texts.values()]
        self._encode([part for document in documents for part in document.parts])
        return [
            self.shortened(number, text, document)
            if any(len(part.ids) > self.max_length for part in document.parts)
            else document
            for (number, text), document in zip(texts.items(), documents, strict=True)
        ]

    def shortened(self, number: int, text: str, document: Document) -> Document:
        """A text that is too long is cut into sentences, and those are halved until they fit."""
        document = self._document(text, by_sentence=True, must_fit=True)
        self._encode(document.parts)
        message = "Input %d is longer than model.context=%d tokens, and is read in %d parts."
        log.warning(message, number + 1, self.context, len(document.parts))
        return document

    def _encode(self, parts: Sequence[Part]) -> None:
        encoded = self.tokenizer.encode_batch(part.text for part in parts)
        for part, ids in zip(parts, encoded, strict=True):
            part.ids = ids

    def _document(self, text: str, by_sentence: bool, must_fit: bool = False) -> Document:
        if not text.strip():
            return Document([])
        if not (must_fit or self.glossary) and PLAIN_SENTENCE.fullmatch(text):
            return Document([Part("", text, (), self._in_usual_case(text))])
        text, found = spans.marked(text) if self.protects else (text, [])
        if self.glossary:
            text, found = self.glossary.marked(text, found)
        pieces, ending = layout.pieces(text, self.rules) if by_sentence else ([Piece("", text)], "")
        if must_fit:
            pieces = [half for piece in pieces for half in self._halved(piece)]
        remaining = iter(found)

        def unmarked(kept: str) -> str:
            return spans.MARK.sub(lambda _: next(remaining).text, kept) if found else kept

        parts = []
        for before, sentence in pieces:
            before = unmarked(before)
            own = list(itertools.islice(remaining, len(spans.MARK.findall(sentence))))
            parts.append(Part(before, sentence, own, self._readable(sentence, by_sentence)))
        return Document(parts, unmarked(ending))

    def _readable(self, sentence: str, by_sentence: bool = True) -> str:
        text = self._in_usual_case(layout.unwrapped(sentence) if by_sentence else sentence)
        if not self.protects:
            return text
        return spans.numbered(text).translate(self._stand_ins(sentence))

    def _in_usual_case(self, text: str) -> str:
        return casing.in_usual_case(text, self.tokenizer, self.case) if self.case else text

    def _stand_ins(self, sentence: str) -> dict[int, str]:
        """A vocabulary without placeholders gets numbers instead, which most models copy."""
        if not spans.MARK.search(sentence) or has_placeholders(self.tokenizer):
            return {}
        unused = (number for number in map(str, itertools.count(71)) if number not in sentence)
        return dict(zip(map(ord, PLACEHOLDERS), unused, strict=False))

    def _halved(self, piece: Piece) -> Iterator[Piece]:
        """Between words if there are several."""
        before, sentence = piece
        if (
            len(sentence) < 2
            or len(self.tokenizer.encode(self._readable(sentence))) <= self.max_length
        ):
            yield piece
            return
        spaces = [space.span() for space in regex.finditer(r"(?<=\S)\s++(?=\S)", sentence)]
        start, end = spaces[(len(spaces) - 1) // 2] if spaces else (len(sentence) // 2,) * 2
        yield from self._halved(Piece(before, sentence[:start]))
        yield from self._halved(Piece(sentence[start:end], sentence[end:]))

    def restore(self, document: Document, outputs: list[str]) -> str:
        """One text from the outputs for an input's parts, or for the first few of them."""
        texts: list[str] = []
        for part, output in zip(document.parts, outputs, strict=False):
            before = part.before
            if texts and before in ("", " "):  # The target's script decides on the space.
                before = "" if regex.match(FULL_WIDTH, texts[-1][-1:]) else " "
            texts += before, self._restored(part, output)
        return "".join(texts) + document.ending * (len(outputs) == len(document.parts))

    @functools.cached_property
    def _copies_digits(self) -> bool:
        """A model that was taught to copy writes a number digit by digit, and may lose count."""
        return self.protects and has_placeholders(self.tokenizer)

    def _restored(self, part: Part, output: str) -> str:
        if self._copies_digits:
            output = digits.recounted(output, part.sentence)
        if self.case and casing.is_in_capitals(part.sentence):
            output = output.upper()
        if self.by_sentence and "\n" in part.sentence:
            output = layout.wrapped_like(output, part.sentence)
        if not (part.spans or (self.protects and spans.PLACEHOLDER.search(output))):
            return output
        for placeholder, number in list(self._stand_ins(part.sentence).items())[: len(part.spans)]:
            output = regex.sub(rf"(?<!\d){number}(?!\d)", chr(placeholder), output)
        return spans.restore(output, spans.numbered(part.sentence), part.spans)

    def stable_text(self, document: Document, output: str) -> str:
        """What is certain of an input's translation, given the start of its first part's output."""
        part = document.parts[0]
        if part.spans or part.sentence != part.text or digits.REPEATED_DIGIT.search(part.text):
            return part.before
        return part.before + self._restored(part, output.rstrip(" ") if self.protects else output)

    def as_output(self, part: Part, translation: str) -> str:
        """A given translation of a part, or its start, as the model would write it."""
        if part.spans:
            translation = spans.concealed(translation, part.spans)
        if casing.is_in_capitals(part.sentence):
            translation = self._in_usual_case(translation)
        return translation.translate(self._stand_ins(part.sentence))

    def aligned(
        self, number: int, text: str, document: Document, translation: str
    ) -> list[tuple[Sequence[int], str]]:
        """Each part's ids with its sentence of the translation, or else the two texts whole."""
        if parts := document.parts:
            texts = [translation.removeprefix(parts[0].before).removesuffix(document.ending)]
            if len(parts) > 1:
                texts = [piece.sentence for piece in layout.pieces(translation, "en")[0]]
            if len(texts) == len(parts):
                return [(x.ids, self.as_output(x, y)) for x, y in zip(parts, texts, strict=True)]
        if len(ids := self.tokenizer.encode(text)) <= self.max_length:
            return [(ids, translation)]
        message = "Input %d gets no score, since its source is longer than model.context=%d tokens."
        log.warning(message, number + 1, self.context)
        return []


def target_sentences(prefix: str, count: int) -> list[str]:
    """A prefix in at most `count` sentences. A space at its end belongs to the next token."""
    pieces = sentences.split(prefix) if count > 1 else [prefix]
    return [x.strip() for x in (*pieces[: count - 1], "".join(pieces[count - 1 :])) if x.strip()]
