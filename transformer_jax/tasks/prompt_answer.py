"""A language model that answers prompts, and is trained on the answers only."""

import functools
from collections.abc import Sequence
from typing import Any

from transformer_jax.data import chat, sources
from transformer_jax.data.batches import Batches, BatchSize, ExampleBatches
from transformer_jax.data.corpus import Corpus
from transformer_jax.data.examples import Answers
from transformer_jax.data.store import MemoryStore, Store
from transformer_jax.data.tables import Record
from transformer_jax.decoding.config import DecodeConfig
from transformer_jax.tasks.language_model import LanguageModelling


class PromptAnswer(LanguageModelling):
    name = "prompt-answer"
    fields = sources.PAIRS

    @classmethod
    def learn(cls, text: Corpus, facts: dict[str, Any]) -> dict[str, Any]:
        return {"opens": facts.get("opens", True)}

    @functools.cached_property
    def around(self) -> tuple[list[int], list[int]]:
        """A prompt is a user's turn where there is a chat template, and otherwise a line."""
        if self.tokenizer.settings.get("chat_template"):
            return chat.around_a_turn(self.tokenizer)
        return self.opening, self.tokenizer.encode("\n")

    def training_batches(self, text: Corpus, size: BatchSize, seed: int) -> Batches:
        return self._batches(text.train, size, seed, cut=False)

    def batches(self, examples: Sequence[Record], size: BatchSize) -> Batches:
        return self._batches(MemoryStore(examples, self.tokenizer), size, 0, cut=True)

    def _batches(self, store: Store, size: BatchSize, seed: int, cut: bool) -> Batches:
        answers = Answers(store, *self.around, self.context, cut=cut)
        fate = "scored by their end" if cut else "skipped in training"
        self.report_too_long(len(answers.lengths), answers.too_long, fate)
        return ExampleBatches(answers, size, self.context, self.setup.data.pack, seed)

    def prompt(self, number: int, given: Any, decode: DecodeConfig) -> list[int]:
        if not isinstance(given, str):
            return super().prompt(number, given, decode)
        return [*self.around[0], *self.tokenizer.encode(given), *self.around[1]]

    def sample_prompts(self, examples: Sequence[Record]) -> list[str]:
        return [prompt for prompt, _ in examples]

    def echo(self, given: Any, decode: DecodeConfig) -> str:
        return ""
