"""A language model that holds conversations, and is trained on the assistant's turns only."""

from collections.abc import Sequence
from typing import Any

from transformer_jax.data.formats import sources
from transformer_jax.data.formats.tables import Record
from transformer_jax.data.pipeline import chat
from transformer_jax.data.tokenizers.tokenizer import Tokenizer
from transformer_jax.tasks.text.prompt_answer import PromptAnswer


class Conversation(PromptAnswer):
    name = "conversation"
    aliases = ("chat",)
    fields = sources.CONVERSATIONS

    @classmethod
    def adapt(cls, tokenizer: Tokenizer) -> Tokenizer:
        return chat.with_template(tokenizer, chat.PLAIN_TEMPLATE)

    def as_row(self, example: Record) -> dict[str, Any]:
        return {"messages": chat.messages_of(example)}

    def sample_prompts(self, examples: Sequence[Record]) -> list[str]:
        conversations = map(chat.messages_of, examples)
        return [next((m["content"] for m in c if m["role"] == "user"), "") for c in conversations]
