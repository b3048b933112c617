"""Words in scripts that are written without spaces, for scores that count words."""

from collections.abc import Iterable

import regex

KANA = r"\p{Hiragana}\p{Katakana}ー"
UNSPACED = rf"[\p{{Han}}{KANA}\p{{Thai}}\p{{Lao}}\p{{Khmer}}\p{{Myanmar}}\p{{Tibetan}}]"
FULL_WIDTH = rf"[\p{{Han}}{KANA}\u3000-\u303f\uff01-\uff65]"
"""Chinese and Japanese characters and signs, after which no space is written."""
LEAST_SHARE = 0.1
"""Of a text's letters, from which on a script decides how it is scored."""


def spaced(text: str) -> str:
    """The text, with spaces around each character of a script that has none between words."""
    return regex.sub(rf"{UNSPACED}\p{{M}}*", r" \g<0> ", text)


def bleu_tokenizer(references: Iterable[str]) -> str:
    """sacreBLEU's `zh` for Chinese, `char` for other scripts without spaces, and else `13a`."""
    text = "".join(references)
    letters, unspaced, han = (
        regex.subn(kind, "", text)[1] for kind in (r"[\p{L}\p{M}]", UNSPACED, r"\p{Han}")
    )
    if unspaced <= LEAST_SHARE * letters:
        return "13a"
    return "zh" if unspaced - han <= LEAST_SHARE * unspaced else "char"
