"""A conversation as token ids, by the checkpoint's chat template."""

import datetime
import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox
import numpy as np

from transformer_jax.data.formats.tables import Record
from transformer_jax.data.io.files import digest
from transformer_jax.data.pipeline.token_stream import Encoded, RecordEncoder, storage_type
from transformer_jax.data.tokenizers.tokenizer import Tokenizer
from transformer_jax.errors import UserError
from transformer_jax.utils.sequences import shared_length

Messages = Sequence[Mapping[str, str]]
MARK = "\U0010fffd"
"""Stands for a turn's text, to find out what a template puts around it. It is for private use."""
PLAIN_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "{{ message.role + '\\n' + message.content }}"
    "{{ (eos_token if message.role == 'assistant' else '') + '\\n' }}"
    "{% endfor %}{{ 'assistant\\n' if add_generation_prompt else '' }}"
)
"""Each turn is its role on a line, and then its text. The assistant's closes with the end token."""


def has_template(tokenizer: Tokenizer) -> bool:
    return bool(tokenizer.settings.get("chat_template"))


def with_template(tokenizer: Tokenizer, template: str) -> Tokenizer:
    """The tokenizer with this chat template, unless it has its own."""
    if has_template(tokenizer):
        return tokenizer
    start, end = tokenizer.pieces([tokenizer.start, tokenizer.end])
    return tokenizer.with_settings(chat_template=template, bos_token=start, eos_token=end)


def encode_chat(tokenizer: Tokenizer, messages: Messages) -> list[int]:
    """The ids of a conversation, up to where the assistant's next turn begins."""
    return tokenizer.encode_marked(render(tokenizer, _as_text(tokenizer, messages)))


def messages_of(record: Record) -> Messages:
    """The turns of a record, which is a conversation's JSON, or a prompt and its answer."""
    if len(record) == 1:
        return list(json.loads(record[0]))
    return [{"role": "user", "content": record[0]}, {"role": "assistant", "content": record[1]}]


class ConversationEncoder(RecordEncoder):
    """Encodes a conversation as its ids and a loss mask, which is 1 for the assistant's."""

    @property
    def stamp(self) -> str:
        return digest(super().stamp, template_source(self.tokenizer), _token_names(self.tokenizer))

    def __call__(self, records: Sequence[Record]) -> Encoded:
        fields = [part for r in records for part in encode_turns(self.tokenizer, messages_of(r))]
        tokens = np.concatenate(fields).astype(storage_type(self.tokenizer))
        return Encoded(tokens, np.reshape([len(field) for field in fields], (-1, 2)))


def encode_turns(tokenizer: Tokenizer, messages: Messages) -> tuple[list[int], list[int]]:
    """The ids of a whole conversation, and its loss mask.

    The mask is 1 for the text of each assistant turn, and for the special token that closes it.
    """
    text, spans = _assistant_spans(tokenizer, _as_text(tokenizer, messages))
    ids = tokenizer.encode_marked(text)
    marks = [0] * len(ids)
    # Tokens never span a special token, so the text before the last closing one can be left out.
    offset = first_token = 0
    for number, (start, stop) in enumerate(spans, 1):
        closing = _opening_special(tokenizer, text[stop:])
        stop = text.index(closing, stop) + len(closing)
        begin, end = (
            first_token + shared_length(part, ids[first_token:])
            for part in tokenizer.encode_marked_batch([text[offset:start], text[offset:stop]])
        )
        marks[begin:end] = [1] * (end - begin)
        if closing:
            offset, first_token = stop - len(closing), end - 1
        elif number == len(spans):  # Without an end token the model would never learn to stop.
            ids, marks = [*ids[:end], tokenizer.end], [*marks[:end], 1]
    return ids, marks


def end_of_turn(tokenizer: Tokenizer) -> int:
    """The last token of the assistant's turn, which need not be the tokenizer's end token."""
    ids, marks = encode_turns(tokenizer, messages_of(("a", "b")))
    return [token for token, mark in zip(ids, marks, strict=True) if mark][-1]


def _assistant_spans(tokenizer: Tokenizer, messages: Messages) -> tuple[str, list[tuple[int, int]]]:
    """The rendered conversation, and where the text of each of the assistant's turns lies in it."""
    text = render(tokenizer, messages, add_generation_prompt=False)
    mark = MARK
    while mark in text:
        mark += MARK
    hollow = [{**m, "content": f"<{mark}>"} if m["role"] == "assistant" else m for m in messages]
    first, *gaps = render(tokenizer, hollow, add_generation_prompt=False).split(f"<{mark}>")
    answers = [m["content"].strip() for m in messages if m["role"] == "assistant"]
    spans, start = [], len(first)
    for number, (answer, gap) in enumerate(zip(answers, gaps, strict=False), 1):
        found = text.find(answer, start)
        stop = text.find(gap, found + len(answer)) if number < len(gaps) else len(text) - len(gap)
        if not start <= found <= stop:
            break
        spans.append((start, stop))
        start = stop + len(gap)
    if len(spans) != len(answers) or not text.startswith(first):
        raise UserError(
            "The model's chat template leaves out or rewrites the assistant's turn "
            f"{answers[min(len(spans), len(answers) - 1)][:60]!r}, so it cannot be trained on."
        )
    return text, spans


def _opening_special(tokenizer: Tokenizer, text: str) -> str:
    """The special token that a text opens with, after any white space, or else nothing."""
    text = text.lstrip()
    return max(filter(text.startswith, tokenizer.special), key=len, default="")


def around_a_turn(tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """What goes before and after the text of a user's only turn."""
    before, _, after = render(tokenizer, [{"role": "user", "content": MARK}]).partition(MARK)
    return tokenizer.encode_marked(before), tokenizer.encode_marked(after)


def _as_text(tokenizer: Tokenizer, messages: Messages) -> Messages:
    """Breaks up special tokens in a turn with an invisible joiner, so it cannot forge turns."""
    if not all(
        isinstance(m.get("role"), str) and isinstance(m.get("content"), str) for m in messages
    ):
        raise UserError('Each message must be like {"role": "user", "content": "Hello"}.')

    def harmless(text: str) -> str:
        for name in tokenizer.special:
            text = text.replace(name, f"{name[0]}\u2060{name[1:]}")
        return text

    return [{**m, "role": harmless(m["role"]), "content": harmless(m["content"])} for m in messages]


def template_source(tokenizer: Tokenizer) -> str:
    source = tokenizer.settings.get("chat_template")
    if isinstance(source, list):
        source = {entry["name"]: entry["template"] for entry in source}.get("default")
    if not source:
        raise UserError("This model has no chat template. Give it a plain prompt.")
    return str(source)


def _token_names(tokenizer: Tokenizer) -> dict[str, Any]:
    return {key: value for key, value in tokenizer.settings.items() if key.endswith("_token")}


def render(tokenizer: Tokenizer, messages: Messages, add_generation_prompt: bool = True) -> str:
    try:
        return _template(template_source(tokenizer)).render(
            messages=messages,
            add_generation_prompt=add_generation_prompt,
            tools=None,
            documents=None,
            **_token_names(tokenizer),
        )
    except jinja2.TemplateError as error:
        raise UserError(f"The model's chat template refuses these messages: {error}") from None


class _GenerationTag(jinja2.ext.Extension):
    """Some templates mark the assistant's text with `{% generation %}`, which prints its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


@functools.cache
def _template(source: str) -> jinja2.Template:
    """Compiles a template in a sandbox, since it comes with a downloaded checkpoint."""

    def refuse(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    sandbox: Any = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationTag]
    )
    sandbox.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    sandbox.globals["raise_exception"] = refuse
    sandbox.globals["strftime_now"] = lambda form: datetime.datetime.now().strftime(form)
    return sandbox.from_string(source)  # type: ignore[no-any-return]
