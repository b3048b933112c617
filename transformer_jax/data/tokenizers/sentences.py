"""Cuts text into sentences, with the rules of Wikimedia's sentencex."""

from collections.abc import Sequence

import regex
import sentencex

COMMON_WORDS = {
    "en": "the and is you with",
    "de": "der und ist ein eine ich nicht",
    "fr": "le les et est une je",
    "es": "el los y es está",
    "it": "il che è di non",
    "pt": "os um uma não é",
    "nl": "het een van ik niet",
    "da": "og er jeg ikke på",
    "pl": "się nie jest że w",
    "fi": "ja ei että hän oli",
    "ru": "и не что это он",
    "uk": "і що це він та",
}
"""These tell apart the languages that share a script, whose abbreviations sentencex knows."""
SCRIPTS = {
    "am": "Ethiopic",
    "ar": "Arabic",
    "bn": "Bengali",
    "el": "Greek",
    "gu": "Gujarati",
    "hi": "Devanagari",
    "hy": "Armenian",
    "ja": "Hiragana",
    "kn": "Kannada",
    "ml": "Malayalam",
    "my": "Myanmar",
    "pa": "Gurmukhi",
    "ta": "Tamil",
    "te": "Telugu",
}
"""The script of each other language for which it has rules."""
MOST_PARAGRAPHS = 0.1
"""A corpus is one of sentences if at most this share of its texts has several."""


def split(text: str, language: str = "en") -> list[str]:
    """The sentences, each with the white space after it."""
    sentences: list[str] = []
    for part in sentencex.segment(language, text):
        if sentences and not (_has_word(part) and _has_word(sentences[-1])):
            sentences[-1] += part
        else:
            sentences.append(part)
    return sentences


def _has_word(text: str) -> bool:
    return any(character.isalpha() for character in text)


def best_language(texts: Sequence[str]) -> str:
    """The language whose rules suit the texts. English's serve for those that have none."""
    signs = {name: rf"\b({words.replace(' ', '|')})\b" for name, words in COMMON_WORDS.items()}
    signs |= {name: rf"\p{{{script}}}" for name, script in SCRIPTS.items()}
    openings = [text[:1000].lower() for text in texts]
    matches = {
        name: sum(map(bool, map(regex.compile(sign).search, openings)))
        for name, sign in signs.items()
    }
    language = max(matches, key=matches.__getitem__)
    return language if matches[language] > len(texts) / 4 else "en"


def are_sentences(texts: Sequence[str], language: str) -> bool:
    several = sum(len(split(text, language)) > 1 for text in texts)
    return several <= MOST_PARAGRAPHS * len(texts)
