"""Mends the one slip that a translator often makes in copying a number."""

import regex

NUMBER = regex.compile(r"[0-9]+")
REPEATED_DIGIT = regex.compile(r"([1-9])\1+")
"""Zeros are left out, as a translation may rightly change their count: 10 million is 1000万."""


def recounted(output: str, source: str) -> str:
    """The output, in which a number such as 3111 becomes the source's 311 if that is missing."""
    if not REPEATED_DIGIT.search(source):
        return output
    given, written = (set(NUMBER.findall(text)) for text in (source, output))
    missing = {_once(x): x for x in sorted(given - written) if REPEATED_DIGIT.search(x)}
    return NUMBER.sub(lambda x: x[0] if x[0] in given else missing.get(_once(x[0]), x[0]), output)


def _once(number: str) -> str:
    return REPEATED_DIGIT.sub(r"\1", number)
