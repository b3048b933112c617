"""Turns token ids into labels that people can read."""

from collections.abc import Sequence
from typing import NamedTuple

from transformer_jax.data.tokenizers.tokenizer import Tokenizer


class Spelled(NamedTuple):
    labels: list[str]
    """Each with the space before it, if it has one."""
    firsts: list[int]
    """Each label's first token. The tokens that spell one character in bytes share a label."""

    @classmethod
    def each(cls, labels: Sequence[str]) -> "Spelled":
        return cls(list(labels), list(range(len(labels))))


def spell(tokenizer: Tokenizer, ids: Sequence[int]) -> Spelled:
    special = {token: name for name, token in tokenizer.special.items()}
    spelled, before, first = Spelled([], []), 0, 0
    for stop in range(1, len(ids) + 1):
        # After the label before it, since some tokenizers drop a space at the start of a text.
        prefix, both = tokenizer.decode(ids[before:first]), tokenizer.decode(ids[before:stop])
        goes_on = stop < len(ids) and ids[stop] not in special and stop - first < 8
        if both.endswith("\ufffd") and goes_on:
            continue
        label = (
            both[len(prefix) :] if both.startswith(prefix) else tokenizer.decode(ids[first:stop])
        )
        spelled.labels.append(special.get(ids[first], label))
        spelled.firsts.append(first)
        before, first = first, stop
    return spelled
