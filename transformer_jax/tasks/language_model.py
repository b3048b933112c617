"""Language modelling: documents, a decoder alone, and perplexity."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from jax.sharding import Mesh

from transformer_jax._flax import nnx
from transformer_jax.data import sources
from transformer_jax.data.batches import Batches, BatchSize, ExampleBatches, StreamBatches
from transformer_jax.data.corpus import Corpus
from transformer_jax.data.examples import Windows
from transformer_jax.data.store import MemoryStore
from transformer_jax.data.tables import Record
from transformer_jax.decoding.config import DecodeConfig
from transformer_jax.decoding.generate import generate_all
from transformer_jax.hardware import Compute
from transformer_jax.layers.attention import Vectors
from transformer_jax.layers.dropout import Key
from transformer_jax.models import text as models
from transformer_jax.models.cost import Pass, Work
from transformer_jax.tasks.base import Batch, Scores
from transformer_jax.tasks.text import TextTask, perplexity

log = logging.getLogger(__name__)

NEW_TOKENS = 200
MANY_DOCUMENTS = 100
"""A model that saw fewer beginnings has hardly learned its start token, so prompts go without."""


class LanguageModelling(TextTask):
    name = "language-model"
    fields = sources.DOCUMENTS
    arrays = ("inputs", "targets", "segments")

    def build(self, rngs: nnx.Rngs, compute: Compute) -> models.LanguageModel:
        size = self.tokenizer.size
        return models.LanguageModel(self.setup.model, size, compute=compute, rngs=rngs)

    def hidden(self, model: models.LanguageModel, batch: Batch, dropout_key: Key) -> Vectors:
        return model.hidden(batch["inputs"], batch.get("segments"), dropout_key=dropout_key)

    def work(self, batch: Batch) -> Work:
        model = self.setup.model
        return Work(model, self.tokenizer.size, (Pass(model.layers, batch["inputs"].shape[1]),))

    def training_batches(self, text: Corpus, size: BatchSize, seed: int) -> Batches:
        if not self.setup.data.pack:
            windows = Windows(text.train, self.tokenizer, self.context)
            return ExampleBatches(windows, size, self.context, False, seed)
        context = min(self.context, -(-text.train.total // 8) * 8)
        return StreamBatches(text.train, self.tokenizer, size, context, text.examples, seed)

    def batches(self, examples: Sequence[Record], size: BatchSize) -> Batches:
        windows = Windows(MemoryStore(examples, self.tokenizer), self.tokenizer, self.context)
        tokens = BatchSize(tokens=size.rows(self.context) * self.context)
        return ExampleBatches(windows, tokens, self.context, pack=True)

    def predict(
        self, model: Any, mesh: Mesh, inputs: Mapping[int, str], decode: DecodeConfig
    ) -> list[dict[str, Any]]:
        encoded = map(self._opened, self.tokenizer.encode_batch(inputs.values()))
        prompts = dict(zip(inputs, encoded, strict=True))
        for i, ids in prompts.items():
            if len(ids) > self.context:
                log.warning(
                    "Input %d has %d tokens, more than model.context=%d, so only its end is read.",
                    *(i + 1, len(ids), self.context),
                )
        wanted = {i: decode.limit(len(ids), default=NEW_TOKENS) for i, ids in prompts.items()}
        new: dict[int, list[int]] = {i: [] for i in prompts}
        active, rounds = [i for i in prompts if wanted[i]], 0
        while active:
            windows = [self._window(prompts[i] + new[i], fresh=not rounds) for i in active]
            limits = [
                min(wanted[i] - len(new[i]), self.context + 1 - len(window))
                for i, window in zip(active, windows, strict=True)
            ]
            this_round = decode.replace(seed=(decode.seed + rounds * 1_000_003) % 2**31)
            outputs = generate_all(model, mesh, windows, limits, self.special, this_round, active)
            for i, ids in zip(active, outputs, strict=True):
                new[i] += ids
            active = [
                i for i in active if len(new[i]) < wanted[i] and new[i][-1] not in self.special.ends
            ]
            rounds += 1
        return [{"text": self._continuation(prompts[i], new[i])} for i in prompts]

    def _opened(self, ids: list[int]) -> list[int]:
        return [self.special.start, *ids] if self.examples >= MANY_DOCUMENTS or not ids else ids

    def _window(self, ids: list[int], fresh: bool) -> list[int]:
        """Once the context is full, generation goes on from its last half."""
        return ids if fresh and len(ids) <= self.context else ids[-max(self.context // 2, 1) :]

    def _continuation(self, prompt: list[int], new: list[int]) -> str:
        """Decoded after the prompt, since some tokenizers drop a space at the start of a text."""
        before = self.tokenizer.decode(prompt)
        whole = self.tokenizer.decode(prompt + self.without_end(new))
        if whole.startswith(before):
            return whole[len(before) :]
        return self.tokenizer.decode(self.without_end(new))

    def assess(
        self, model: Any, mesh: Mesh, examples: Sequence[Record], loss: float
    ) -> tuple[Scores, list[dict[str, str]]]:
        return {"perplexity": perplexity(loss)}, []

    def samples(self, model: Any, mesh: Mesh, examples: Sequence[Record]) -> list[dict[str, str]]:
        starts = self.tokenizer.encode_batch([text[:200] for (text,) in examples[:4]])
        prompts = [self.tokenizer.decode(ids[: min(8, self.context - 1)]) for ids in starts]
        results = self.predict(model, mesh, dict(enumerate(prompts)), self.setup.decode)
        return [{"prompt": p, "output": r["text"]} for p, r in zip(prompts, results, strict=True)]

    def show(self, given: str, result: Mapping[str, Any]) -> str:
        return f"{given}{result['text']}"
