"""Language modelling: documents, a decoder alone, and perplexity."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

import jax
from jax.sharding import Mesh

from transformer_jax.data.config import DataConfig
from transformer_jax.data.formats import sources
from transformer_jax.data.formats.tables import Record
from transformer_jax.data.pipeline import chat
from transformer_jax.data.pipeline.batches import Batches, BatchSize, ExampleBatches, StreamBatches
from transformer_jax.data.pipeline.corpus import Corpus
from transformer_jax.data.pipeline.examples import Windows
from transformer_jax.data.tokenizers.spelling import spell
from transformer_jax.data.tokenizers.tokenizer import Tokenizer
from transformer_jax.hardware.compute import Compute
from transformer_jax.inference.config import DecodeConfig
from transformer_jax.inference.generate import Past, generate_all
from transformer_jax.models.cost import Pass, Work
from transformer_jax.models.text import LanguageModel
from transformer_jax.tasks import attention_views
from transformer_jax.tasks.base import Batch, Samples, Scores, Setup, Task, find_task, texts_of
from transformer_jax.tasks.text.corpus_task import perplexity
from transformer_jax.tasks.text.generation import GenerationTask, OnText, has_ended
from transformer_jax.utils.flax import nnx

log = logging.getLogger(__name__)

NEW_TOKENS = 200
USUAL_ROW_DOCUMENTS = 12
"""Without the data, a plan assumes that no row touches more documents than this."""
WINDOW_STEPS = 8
"""Once the context is full, the window moves on by an eighth of it at a time."""
MANY_DOCUMENTS = 100
"""A model that saw fewer beginnings has hardly learned its start token, so prompts go without."""


class LanguageModelling(GenerationTask):
    name = "language-model"
    aliases: ClassVar[tuple[str, ...]] = ("generation", "text-generation")
    body = "decoder"
    fields: ClassVar[tuple[str, ...]] = sources.DOCUMENTS

    @classmethod
    def variant(cls, data: DataConfig) -> type[Task]:
        if sources.holds_conversations(data):
            return find_task("conversation")
        return find_task("prompt-answer") if sources.holds_pairs(data) else cls

    @classmethod
    def learn(cls, text: Corpus, facts: dict[str, Any]) -> dict[str, Any]:
        return {"opens": facts.get("opens") or text.examples >= MANY_DOCUMENTS}

    @classmethod
    def sketch(cls, setup: Setup, size: BatchSize) -> tuple[Self, Batch]:
        task, batch = super().sketch(setup, size)
        if cls.fields != sources.DOCUMENTS or not setup.data.pack:
            return task, batch
        lengths = jax.ShapeDtypeStruct((len(batch["inputs"]), USUAL_ROW_DOCUMENTS), "int32")
        return task, {**batch, "segment_lengths": lengths}

    def build(self, rngs: nnx.Rngs, compute: Compute) -> LanguageModel:
        return LanguageModel(self.setup.model, self.vocabulary, compute=compute, rngs=rngs)

    def work(self, batch: Batch) -> Work:
        model = self.setup.model
        documents = batch["segment_lengths"].shape[1] if "segment_lengths" in batch else 0
        passes = (Pass(model.layers, batch["inputs"].shape[1]),)
        return Work(model, self.vocabulary, passes, documents=documents)

    def training_batches(self, text: Corpus, size: BatchSize, seed: int) -> Batches:
        length = self.setup.model.row_length
        if not self.setup.data.pack:
            windows = Windows(text.train, self.tokenizer, length)
            return ExampleBatches(windows, size, length, False, seed)
        length = min(length, -(-text.train.total // 8) * 8)
        return StreamBatches(text.train, self.tokenizer, size, length, text.examples, seed)

    def batches(self, examples: Sequence[Record], size: BatchSize) -> Batches:
        length = self.setup.model.row_length
        windows = Windows(self.store(examples), self.tokenizer, length)
        tokens = BatchSize(tokens=size.rows(length) * length)
        return ExampleBatches(windows, tokens, length, pack=True)

    @property
    def opening(self) -> list[int]:
        return [self.tokenizer.start] if self.facts.get("opens") else []

    @property
    def usual_limit(self) -> int:
        return NEW_TOKENS

    def prompt(self, number: int, given: Any, decode: DecodeConfig) -> list[int]:
        if _is_conversation(given):
            return chat.encode_chat(self.tokenizer, given)
        (text,) = texts_of({number: given})
        if decode.chat:
            return chat.encode_chat(self.tokenizer, [{"role": "user", "content": text}])
        return self.opening + self.tokenizer.encode(text) or [self.tokenizer.start]

    def write(
        self,
        model: Any,
        mesh: Mesh,
        inputs: Mapping[int, Any],
        decode: DecodeConfig,
        hear: OnText | None = None,
    ) -> list[str]:
        prompts = {i: self.prompt(i, given, decode) for i, given in inputs.items()}
        for i, ids in prompts.items():
            if len(ids) > self.context:
                message = (
                    "Input %d has %d tokens, more than model.context=%d, so only its end is read."
                )
                log.warning(message, i + 1, len(ids), self.context)
        wanted = {i: decode.limit(len(ids), self.usual_limit) for i, ids in prompts.items()}
        new: dict[int, list[int]] = {i: [] for i in prompts}
        active, this_round = [i for i in prompts if wanted[i]], decode
        # A reply is a text of its own; anything else goes on from its prompt.
        before = {i: prompts[i] if self.echo(inputs[i], decode) else [] for i in prompts}
        listener = self.listener(next(iter(before.values()), []), decode, hear)
        while active:
            pasts = [Past(prompts[i] + new[i], len(new[i]), wanted[i]) for i in active]
            windows = list(map(self._window, pasts))
            limits = [
                min(past.remaining, self.context + 1 - len(window))
                for past, window in zip(pasts, windows, strict=True)
            ]
            outputs = generate_all(
                model, mesh, windows, limits, active, 0, this_round, listener, pasts=pasts
            )
            for i, ids in zip(active, outputs, strict=True):
                new[i] += ids
            active = [
                i for i in active if len(new[i]) < wanted[i] and not has_ended(new[i], decode)
            ]
            seed = (this_round.seed + 1_000_003) % 2**31
            this_round = decode.replace(seed=seed)
        return [self.text_after(before[i], new[i], decode) for i in prompts]

    def _window(self, past: Past) -> list[int]:
        """As much of the text's end as leaves space in the context for the next tokens."""
        if len(past.ids) <= self.context:
            return past.ids
        step = min(past.remaining, max(self.context // WINDOW_STEPS, 1))
        return past.ids[step - 1 - self.context :]

    def assess(
        self, model: Any, mesh: Mesh, examples: Sequence[Record], loss: float
    ) -> tuple[Scores, Samples]:
        return {"perplexity": perplexity(loss)}, []

    def samples(self, model: Any, mesh: Mesh, examples: Sequence[Record]) -> Samples:
        prompts = self.sample_prompts(examples[:4])
        results = self.predict(model, mesh, dict(enumerate(prompts)), self.setup.decode)
        return [{"prompt": p, "output": r["text"]} for p, r in zip(prompts, results, strict=True)]

    def sample_prompts(self, examples: Sequence[Record]) -> list[str]:
        starts = self.tokenizer.encode_batch([text[:200] for (text,) in examples])
        return [self.tokenizer.decode(ids[: min(8, self.context - 1)]) for ids in starts]

    def attention(
        self, model: Any, mesh: Mesh, given: Any, decode: DecodeConfig
    ) -> list[attention_views.View]:
        ids = self.prompt(0, given, decode)
        attention_views.check_length(len(ids), self.context)
        tokens = spell(self.tokenizer, ids)
        return attention_views.labelled(
            attention_views.weights_of_one(model, [ids]), decoder=(tokens, tokens)
        )

    def is_one(self, inputs: Any) -> bool:
        return super().is_one(inputs) or _is_conversation(inputs)

    def echo(self, given: Any, decode: DecodeConfig) -> str:
        return given if isinstance(given, str) and not decode.chat else ""

    def for_export(self) -> tuple[str, Tokenizer, DecodeConfig]:
        tokenizer = self.framing(self.opening, [])
        decode = self.completed(self.setup.decode)
        if not (decode.max_new_tokens or decode.max_length):  # transformers would stop after 20.
            # It has no moving window either, and fails beyond the positions that were learned.
            is_short = self.setup.model.positions == "learned" and self.context <= self.usual_limit
            limit = (
                {"max_length": self.context} if is_short else {"max_new_tokens": self.usual_limit}
            )
            decode = decode.replace(**limit)
        return LanguageModelling.name, tokenizer, decode


def _is_conversation(given: Any) -> bool:
    return isinstance(given, list) and bool(given) and all(isinstance(m, Mapping) for m in given)
