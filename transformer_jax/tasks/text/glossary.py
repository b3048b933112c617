"""Terms whose translation is fixed. The model reads a placeholder for each, as for a URL."""

import functools
import os
from collections.abc import Sequence

import regex

from transformer_jax.data.config import DataConfig
from transformer_jax.data.formats import sources
from transformer_jax.data.formats.tables import Record
from transformer_jax.data.tokenizers import spans
from transformer_jax.data.tokenizers.scripts import UNSPACED
from transformer_jax.data.tokenizers.spans import Span
from transformer_jax.errors import UserError

_LETTER = rf"[\w--{UNSPACED}]"


class Glossary:
    """A term matches whole words, and the longest wins. One in lower case matches in any case."""

    def __init__(self, entries: Sequence[Record], name: str) -> None:
        self._translations: dict[str, str] = {}
        for term, translation in ((a.strip(), b.strip()) for a, b in entries):
            if self._translations.setdefault(term, translation) != translation:
                raise UserError(f"{name} has two translations of {term!r}. Keep one.")
        self._in_capitals = {term.upper(): term for term in self._translations}
        self._pattern = regex.compile(
            rf"(?V1){spans.MARK.pattern}|(?:(?<!{_LETTER})|(?!{_LETTER}))(?i:\L<terms>)"
            rf"(?:(?!{_LETTER})|(?<!{_LETTER}))",
            terms=list(self._translations),
        )

    @staticmethod
    def open(path: str) -> "Glossary":
        if not os.path.isfile(path):
            raise UserError(f"decode.glossary={path} is no file. Give a table of terms.")
        return _read(path, os.stat(path).st_mtime_ns)

    def marked(self, text: str, protected: Sequence[Span]) -> tuple[str, list[Span]]:
        """Adds the terms to what `spans.marked` has found."""
        earlier, found = iter(protected), []

        def mark(match: regex.Match[str]) -> str:
            if spans.MARK.fullmatch(match[0]):
                found.append(next(earlier))
            elif translation := self._translation(match[0]):
                found.append(Span.at(match, translation))
            else:
                return str(match[0])
            return found[-1].kind

        return self._pattern.sub(mark, text), found

    def _translation(self, words: str) -> str | None:
        """It takes on the capitals that the words have, and the term has not."""
        if words in self._translations:
            return self._translations[words]
        if words in self._in_capitals:
            return self._translations[self._in_capitals[words]].upper()
        translation = self._translations.get(words.lower())
        return translation and translation[0].upper() + translation[1:]


@functools.lru_cache(maxsize=4)
def _read(path: str, modified: int) -> Glossary:
    return Glossary(sources.read_all(path, DataConfig(), sources.PAIRS), path)
