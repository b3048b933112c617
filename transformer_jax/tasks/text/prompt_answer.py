"""A language model that answers prompts, and is trained on the answers only."""

import functools

from transformer_jax.data.formats import sources
from transformer_jax.data.formats.tables import Record
from transformer_jax.data.pipeline import chat
from transformer_jax.data.pipeline.token_stream import RecordEncoder
from transformer_jax.data.tokenizers.tokenizer import Tokenizer
from transformer_jax.tasks.text.batching import Batching
from transformer_jax.tasks.text.language_model import LanguageModelling
from transformer_jax.tasks.text.prompts import PromptFormat


class PromptAnswer(LanguageModelling):
    name = "prompt-answer"
    fields = sources.PAIRS

    @classmethod
    def encoder_for(cls, tokenizer: Tokenizer, rules_version: int) -> type[RecordEncoder]:
        """Runs under the first data rules encode a prompt and its answer separately."""
        is_chat = chat.has_template(tokenizer) and rules_version > 1
        return chat.ConversationEncoder if is_chat else RecordEncoder

    @functools.cached_property
    def prompt_format(self) -> PromptFormat:
        """Without a chat template, the prompt is a line and the answer follows it."""
        tokenizer = self.tokenizer
        if self.encoder is chat.ConversationEncoder:
            return PromptFormat(tokenizer, answers=True, is_chat=True)
        if chat.has_template(tokenizer):
            return PromptFormat(tokenizer, *chat.around_a_turn(tokenizer), answers=True)
        return PromptFormat(tokenizer, self.start_ids, tokenizer.encode("\n"), answers=True)

    @property
    def batching(self) -> Batching:
        return self.prompt_format.answer_batching(self.setup)

    def sample_prompt(self, example: Record) -> str:
        return example[0]
