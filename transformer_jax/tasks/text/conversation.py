"""A language model that holds conversations, and is trained on the assistant's turns only."""

import functools
from typing import Any

from transformer_jax.data.formats import sources
from transformer_jax.data.formats.tables import Record
from transformer_jax.data.pipeline import chat
from transformer_jax.data.pipeline.token_stream import RecordEncoder
from transformer_jax.data.tokenizers.tokenizer import Tokenizer
from transformer_jax.tasks.text.batching import Batching
from transformer_jax.tasks.text.language_model import LanguageModelling
from transformer_jax.tasks.text.prompts import PromptFormat


class Conversation(LanguageModelling):
    name = "conversation"
    aliases = ("chat",)
    fields = sources.CONVERSATIONS

    @classmethod
    def adapt(cls, tokenizer: Tokenizer) -> Tokenizer:
        return chat.with_template(tokenizer, chat.PLAIN_TEMPLATE)

    @classmethod
    def encoder_for(cls, tokenizer: Tokenizer, rules_version: int) -> type[RecordEncoder]:
        return chat.ConversationEncoder if chat.has_template(tokenizer) else RecordEncoder

    @functools.cached_property
    def prompt_format(self) -> PromptFormat:
        """A model that was not trained as this task may lack a template, and is given lines."""
        is_chat, line_end = chat.has_template(self.tokenizer), self.tokenizer.encode("\n")
        return PromptFormat(self.tokenizer, self.start_ids, line_end, answers=True, is_chat=is_chat)

    @property
    def batching(self) -> Batching:
        return self.prompt_format.answer_batching(self.setup)

    def as_row(self, example: Record) -> dict[str, Any]:
        return {"messages": chat.messages_of(example)}

    def sample_prompt(self, example: Record) -> str:
        return next((m["content"] for m in chat.messages_of(example) if m["role"] == "user"), "")
