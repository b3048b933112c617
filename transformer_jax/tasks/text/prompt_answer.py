"""A language model that answers prompts, and is trained on the answers only."""

import functools
from collections.abc import Sequence
from typing import Any, ClassVar

from transformer_jax.data.formats import sources
from transformer_jax.data.formats.tables import Record
from transformer_jax.data.pipeline import chat
from transformer_jax.data.pipeline.batches import Batches, BatchSize, ExampleBatches
from transformer_jax.data.pipeline.corpus import Corpus
from transformer_jax.data.pipeline.examples import ALL, Answers, Kept, Turns
from transformer_jax.data.pipeline.store import Numbers, Store
from transformer_jax.data.pipeline.token_stream import RecordEncoder
from transformer_jax.data.tokenizers.tokenizer import Tokenizer
from transformer_jax.inference.config import DecodeConfig
from transformer_jax.tasks.text.language_model import NEW_TOKENS, LanguageModelling

LINE_TEMPLATE = (
    "{% for message in messages %}"
    "{{ message.content + (eos_token if message.role == 'assistant' else '\\n') }}"
    "{% endfor %}"
)
"""Tells other programs how a model without a chat template was given its prompts."""


class PromptAnswer(LanguageModelling):
    name = "prompt-answer"
    fields: ClassVar[tuple[str, ...]] = sources.PAIRS

    @classmethod
    def learn(cls, text: Corpus, facts: dict[str, Any]) -> dict[str, Any]:
        return {"opens": facts.get("opens", True)}

    @classmethod
    def encoder_for(cls, tokenizer: Tokenizer, rules_version: int) -> type[RecordEncoder]:
        as_chat = chat.has_template(tokenizer) and (rules_version > 1 or len(cls.fields) == 1)
        return chat.ConversationEncoder if as_chat else RecordEncoder

    @property
    def is_chat(self) -> bool:
        """Whether an example goes through the chat template as a whole."""
        return self.encoder is chat.ConversationEncoder

    @functools.cached_property
    def around(self) -> tuple[list[int], list[int]]:
        """What goes around a prompt that is encoded by itself, which usually makes it a line."""
        if chat.has_template(self.tokenizer):
            return chat.around_a_turn(self.tokenizer)
        return self.opening, self.tokenizer.encode("\n")

    @property
    def usual_limit(self) -> int:
        return max(NEW_TOKENS, self.setup.model.row_length)

    def example_lengths(self, store: Store) -> Numbers:
        if self.is_chat:
            return Turns.whole_lengths(store)
        return Answers.whole_lengths(store, *self.around)

    def training_batches(self, text: Corpus, size: BatchSize, seed: int) -> Batches:
        return self._batches(text.train, ~self.skipped(text.train), size, seed)

    def batches(self, examples: Sequence[Record], size: BatchSize) -> Batches:
        store = self.store(examples)
        self.report_cut(store, "scored by their end")
        return self._batches(store, ALL, size, 0)

    def _batches(self, store: Store, kept: Kept, size: BatchSize, seed: int) -> Batches:
        examples = (
            Turns(store, self.context, kept)
            if self.is_chat
            else Answers(store, *self.around, self.context, kept)
        )
        return ExampleBatches(examples, size, self.context, self.setup.data.pack, seed)

    def prompt(self, number: int, given: Any, decode: DecodeConfig) -> list[int]:
        if self.is_chat or not isinstance(given, str):
            return super().prompt(number, given, decode.replace(chat=True))
        return [*self.around[0], *self.tokenizer.encode(given), *self.around[1]]

    def completed(self, decode: DecodeConfig) -> DecodeConfig:
        if self.is_chat:
            ends = (*(decode.end_tokens or (self.tokenizer.end,)), chat.end_of_turn(self.tokenizer))
            decode = decode.replace(end_tokens=tuple(dict.fromkeys(ends)))
        return super().completed(decode)

    def sample_prompts(self, examples: Sequence[Record]) -> list[str]:
        return [prompt for prompt, _ in examples]

    def echo(self, given: Any, decode: DecodeConfig) -> str:
        return ""

    def for_export(self) -> tuple[str, Tokenizer, DecodeConfig]:
        name, tokenizer, decode = super().for_export()
        if tokenizer.encode("a\n") == tokenizer.encode("a") + tokenizer.encode("\n"):
            opening = "{{ bos_token }}" if self.opening else ""
            tokenizer = chat.with_template(tokenizer, opening + LINE_TEMPLATE)
        return name, tokenizer, decode
