"""A conversation as token ids, by the checkpoint's chat template."""

import datetime
import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import jinja2
import jinja2.sandbox

from transformer_jax.data.tokenizer import Tokenizer
from transformer_jax.errors import UserError

Messages = Sequence[Mapping[str, str]]


def encode_chat(tokenizer: Tokenizer, messages: Messages) -> list[int]:
    """The conversation, up to where the assistant's next turn begins."""
    return tokenizer.encode_marked(_render(tokenizer, messages))


def around_a_turn(tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """What goes before and after the text of a user's only turn."""
    mark = "\ue000"
    before, _, after = _render(tokenizer, [{"role": "user", "content": mark}]).partition(mark)
    return tokenizer.encode_marked(before), tokenizer.encode_marked(after)


def _render(tokenizer: Tokenizer, messages: Messages) -> str:
    source = tokenizer.settings.get("chat_template")
    if isinstance(source, list):
        source = {entry["name"]: entry["template"] for entry in source}.get("default")
    if not source:
        raise UserError("This model has no chat template. Give it a plain prompt.")
    if not all(
        isinstance(m.get("role"), str) and isinstance(m.get("content"), str) for m in messages
    ):
        raise UserError('Each message must be like {"role": "user", "content": "Hello"}.')

    def harmless(text: str) -> str:
        """An invisible joiner keeps a user's text from spelling a special token."""
        for name in tokenizer.special:
            text = text.replace(name, f"{name[0]}\u2060{name[1:]}")
        return text

    turns = [
        {**m, "role": harmless(m["role"]), "content": harmless(m["content"])} for m in messages
    ]
    names = {key: value for key, value in tokenizer.settings.items() if key.endswith("_token")}
    try:
        return _template(source).render(messages=turns, add_generation_prompt=True, **names)
    except jinja2.TemplateError as error:
        raise UserError(f"The model's chat template refuses these messages: {error}") from None


@functools.cache
def _template(source: str) -> jinja2.Template:
    """Templates come with checkpoints, so they run in a sandbox."""

    def refuse(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    sandbox: Any = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    sandbox.globals["raise_exception"] = refuse
    sandbox.globals["strftime_now"] = lambda form: datetime.datetime.now().strftime(form)
    return sandbox.from_string(source)  # type: ignore[no-any-return]
