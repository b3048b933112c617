"""Checks of the texts that a caller gives to a task."""

from collections.abc import Mapping
from typing import Any

from transformer_jax.errors import UserError


def texts_of(inputs: Mapping[int, Any]) -> list[str]:
    """The inputs as a list, after a check that each is a string."""
    for number, value in inputs.items():
        if not isinstance(value, str):
            raise UserError(f"Input {number + 1} is a {type(value).__name__}. Give it as text.")
    return list(inputs.values())


def text_or_pair(number: int, value: Any) -> tuple[str, str | None]:
    """An input as two texts, of which the second is None unless the input is a pair."""
    if isinstance(value, tuple | list) and len(value) == 2:
        return texts_of({number: value[0]})[0], texts_of({number: value[1]})[0]
    return texts_of({number: value})[0], None
