"""Mends the one slip that a translator often makes in copying a number."""

import regex

NUMBER = regex.compile(r"[0-9]+(?:[.,:'’\s][0-9]+)*")
"""With its marks, since languages differ in them: 2,250 may become 2.250 or 2250."""
DIGITS = regex.compile(r"[0-9]+")
REPEATED_DIGIT = regex.compile(r"([1-9])\1+")
"""Zeros are left out, as a translation may rightly change their count: 10 million is 1000万."""


def recounted(output: str, source: str) -> str:
    """The output, in which a number such as 3111 becomes the source's 311 if that is missing."""
    if not REPEATED_DIGIT.search(source):
        return output
    given, written = _readings(source), _readings(output)
    missing = {_once(x): x for x in sorted(given - written) if REPEATED_DIGIT.search(x)}

    def mended(found: regex.Match[str]) -> str:
        number = found[0]  # A lone digit may well stand for a word, as 1. does for "first".
        return number if number in given or len(number) == 1 else missing.get(_once(number), number)

    return NUMBER.sub(mended, output)


def _readings(text: str) -> set[str]:
    """The digits of each number, both whole and between its marks."""
    groups = [DIGITS.findall(number) for number in NUMBER.findall(text)]
    return {digits for own in groups for digits in (*own, "".join(own))}


def _once(number: str) -> str:
    return REPEATED_DIGIT.sub(r"\1", number)
