"""Conversations, from OpenAI's `messages` or ShareGPT's `conversations`, in one canonical form."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from transformer_jax.errors import UserError

Message = dict[str, str]
ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "model": "assistant",
    "bot": "assistant",
}
"""The role that each speaker's name stands for."""


def canonical_json(turns: Any, where: str, system: str = "", any_order: bool = False) -> str:
    """The JSON of a list of `role` and `content`, whose roles are system, user and assistant.

    `system` is a system prompt that has a column of its own. A row without any turn gives an empty
    string.
    """
    if not (messages := messages_in(turns, where)):
        return ""
    if not any(m["role"] == "assistant" and m["content"].strip() for m in messages):
        raise UserError(f"{where}: there is no assistant turn to learn. Add one or remove the row.")
    if not any_order:
        check_order(messages, where, "Mend that row, or set data.role_order=any")
    if system.strip() and messages[0] != {"role": "system", "content": system}:
        messages.insert(0, {"role": "system", "content": system})
    return json.dumps(messages, ensure_ascii=False)


def messages_in(turns: Any, where: str) -> list[Message]:
    """`turns` is a list, or its JSON as a cell of a table holds it."""
    if isinstance(turns, str) and turns.strip():
        try:
            turns = json.loads(turns)
        except (ValueError, RecursionError):
            raise UserError(f"{where}: the conversation is not a JSON list of turns.") from None
    if not turns:
        return []
    if not (isinstance(turns, list) and all(isinstance(turn, Mapping) for turn in turns)):
        raise UserError(f"{where}: a conversation is a list of objects with role and content.")
    return [_message(turn, f"{where}, turn {n}") for n, turn in enumerate(turns, 1)]


def check_order(messages: Sequence[Message], where: str, advice: str = "Mend that row") -> None:
    """After any system turn, the user and the assistant take turns, and the user begins."""
    first = int(messages[0]["role"] == "system")
    for index, message in enumerate(messages[first:]):
        if message["role"] != (expected := ("user", "assistant")[index % 2]):
            raise UserError(
                f"{where}, turn {first + index + 1}: the role is {message['role']}, where it is "
                f"the {expected}'s turn. {advice}."
            )


def _message(turn: Mapping[str, Any], where: str) -> Message:
    speaker, content = turn.get("role", turn.get("from")), turn.get("content", turn.get("value"))
    role = ROLES.get(str(speaker).strip().lower())
    if role is None:
        raise UserError(f"{where}: the role {speaker!r} is not system, user or assistant.")
    if turn.get("tool_calls") or turn.get("function_call"):
        raise UserError(f"{where}: tool calls cannot be trained on. Write them into the content.")
    if isinstance(content, list) and all(_is_text_part(part) for part in content):
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise UserError(f"{where}: its content is not text.")
    return {"role": role, "content": content}


def _is_text_part(part: Any) -> bool:
    return isinstance(part, Mapping) and isinstance(part.get("text"), str)
