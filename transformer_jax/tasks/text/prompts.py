"""How a language model's input becomes the tokens that it continues."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from transformer_jax.data.pipeline import chat
from transformer_jax.data.pipeline.examples import Answers, Selection, Turns
from transformer_jax.data.pipeline.store import Store
from transformer_jax.data.tokenizers.tokenizer import Tokenizer
from transformer_jax.inference.config import DecodeConfig
from transformer_jax.tasks.base import Setup
from transformer_jax.tasks.inputs import texts_of
from transformer_jax.tasks.text.batching import WholeExamples


@dataclasses.dataclass(frozen=True)
class PromptFormat:
    """A text goes between `before` and `after`. A list of messages goes through the template."""

    tokenizer: Tokenizer
    before: Sequence[int] = ()
    after: Sequence[int] = ()
    answers: bool = False
    """Whether the model was trained to answer a text, rather than to continue it."""
    is_chat: bool = False
    """Whether a text is always a user's message."""

    def encode(self, number: int, prompt: Any, decode: DecodeConfig) -> list[int]:
        if is_conversation(prompt):
            return chat.encode_chat(self.tokenizer, prompt)
        (text,) = texts_of({number: prompt})
        if self.is_chat or (decode.chat and not self.answers):
            return chat.encode_chat(self.tokenizer, [{"role": "user", "content": text}])
        return [*self.before, *self.tokenizer.encode(text), *self.after] or [self.tokenizer.start]

    def echo(self, prompt: Any, decode: DecodeConfig) -> str:
        """The text to print before the output: the prompt, if the output continues it."""
        return prompt if isinstance(prompt, str) and not (decode.chat or self.answers) else ""

    @property
    def end_tokens(self) -> list[int]:
        """The tokens that end an output, apart from the tokenizer's end token."""
        return [chat.end_of_turn(self.tokenizer)] if self.is_chat else []

    def answer_batching(self, setup: Setup) -> WholeExamples:
        """Batches of prompts in this format, in which only the answers count towards the loss."""

        def examples(store: Store, selection: Selection) -> Answers | Turns:
            if self.is_chat:
                return Turns(store, setup.model.context, selection)
            return Answers(store, self.before, self.after, setup.model.context, selection)

        return WholeExamples(setup, examples, truncation="scored by their end")


def is_conversation(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(m, Mapping) for m in value)
