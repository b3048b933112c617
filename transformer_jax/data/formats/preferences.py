"""Rows with a prompt and two answers, of which one is preferred, in one canonical form."""

import json
from collections.abc import Sequence
from typing import Any

from transformer_jax.data.formats.conversations import Message, check_order, messages_in
from transformer_jax.errors import UserError


def canonical_preference(prompt: Any, answers: Sequence[Any], system: str = "") -> list[str]:
    """The JSON of the prompt's turns, and the texts of the chosen and the rejected answer.

    Each part is a text or a list of turns. An answer's list may have the prompt's turns before it.
    A message follows the row's location.
    """
    asked = _turns(prompt, "user", ", prompt")
    chosen, rejected = (
        _turns(answer, "assistant", f", {name}")
        for answer, name in zip(answers, ("chosen", "rejected"), strict=True)
    )
    if not (chosen and rejected):
        return ["", "", ""]
    if chosen[:-1] != rejected[:-1]:
        raise UserError(
            ": chosen and rejected differ before their last turn. Give both one prompt."
        )
    if not (asked := chosen[:-1] or asked):
        return ["", "", ""]
    if system.strip() and asked[0]["role"] != "system":
        asked = [{"role": "system", "content": system}, *asked]
    for answer in (chosen[-1], rejected[-1]):
        check_order([*asked, answer], "")
        if answer["role"] != "assistant":
            raise UserError(": chosen and rejected must each end with the assistant's turn.")
    return [json.dumps(asked, ensure_ascii=False), chosen[-1]["content"], rejected[-1]["content"]]


def _turns(value: Any, role: str, where: str) -> list[Message]:
    if not isinstance(value, str):
        return messages_in([value] if isinstance(value, dict) else value, where)
    if value.lstrip().startswith(('[{"role"', '[{"content"', '[{"from"')):
        return messages_in(value, where)
    return [{"role": role, "content": value}] if value.strip() else []
