"""Masked language modelling: pre-training an encoder, and filling in words."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import jax
from jax.sharding import Mesh

from transformer_jax import sharding
from transformer_jax.data.formats import sources
from transformer_jax.data.formats.tables import Record
from transformer_jax.data.pipeline.batches import Batches, BatchSize, ExampleBatches
from transformer_jax.data.pipeline.corpus import Corpus
from transformer_jax.data.pipeline.examples import MaskedWindows
from transformer_jax.data.pipeline.store import Store
from transformer_jax.data.tokenizers.tokenizer import Tokenizer
from transformer_jax.errors import UserError
from transformer_jax.hardware.compute import Compute
from transformer_jax.inference.batching import Input
from transformer_jax.inference.config import DecodeConfig
from transformer_jax.inference.encoders import run_encoder
from transformer_jax.layers.block import gather_positions
from transformer_jax.models.cost import Pass, Work
from transformer_jax.models.encoder import TextEncoder
from transformer_jax.tasks.attention_views import View
from transformer_jax.tasks.base import Batch, Result, Samples, Scores, texts_of
from transformer_jax.tasks.text.corpus_task import CorpusTask, perplexity
from transformer_jax.tasks.text.encoder_task import encoder_views
from transformer_jax.utils.flax import nnx

GAP = re.compile(r"\[MASK\]|<mask>")
CANDIDATES = 5


class MaskedLanguageModelling(CorpusTask):
    name = "masked-lm"
    aliases = ("fill-mask", "masked-language-model")
    body = "encoder"
    fields = sources.DOCUMENTS

    @classmethod
    def adapt(cls, tokenizer: Tokenizer) -> Tokenizer:
        return tokenizer.for_encoders()

    def build(self, rngs: nnx.Rngs, compute: Compute) -> TextEncoder:
        return TextEncoder(self.setup.model, self.vocabulary, "words", compute=compute, rngs=rngs)

    def work(self, batch: Batch) -> Work:
        model, length = self.setup.model, batch["inputs"].shape[1]
        return Work(model, self.vocabulary + model.width, (Pass(model.layers, length),))

    def training_batches(self, text: Corpus, size: BatchSize, seed: int) -> Batches:
        return self._batches(text.train, size, seed)

    def batches(self, examples: Sequence[Record], size: BatchSize) -> Batches:
        return self._batches(self.store(examples), size, 0)

    def _batches(self, store: Store, size: BatchSize, seed: int) -> Batches:
        length = self.setup.model.row_length
        windows = MaskedWindows(store, self.tokenizer, length, seed)
        return ExampleBatches(windows, size, length, self.setup.data.pack, seed)

    def predict(
        self, model: Any, mesh: Mesh, inputs: Mapping[int, Any], decode: DecodeConfig
    ) -> list[Result]:
        """Each gap is told by itself, from the text around it, with the other gaps still open."""
        texts = texts_of(inputs)
        rows = [row for number in inputs for row in self._rows(number, inputs[number])]
        found = iter(run_encoder(_likeliest, model, mesh, rows))
        results = []
        for text in texts:
            filled, *rest = GAP.split(text)
            gaps = [list(map(self._candidate, *next(found))) for _ in rest]
            for candidates, part in zip(gaps, rest, strict=True):
                filled += candidates[0]["token"] + part
            results.append({"text": filled, "candidates": gaps})
        return results

    def _candidate(self, chance: float, token: int) -> dict[str, Any]:
        word = self.tokenizer.decode([token]).strip().removeprefix("##")
        return {"token": word, "score": float(chance)}

    def attention(self, model: Any, mesh: Mesh, given: Any, decode: DecodeConfig) -> list[View]:
        return encoder_views(self, model, [self._encode(*texts_of({0: given}))[0]])

    def _encode(self, text: str) -> tuple[list[int], list[int]]:
        """The ids, and the places of the gaps among them."""
        if (mask := self.tokenizer.role("mask_token")) is None:
            return self.tokenizer.encode(text), []
        *parts, last = GAP.split(text)
        ids, places = [], []
        # The space before a gap belongs to the token that fills it.
        for part in self.tokenizer.encode_batch(part.removesuffix(" ") for part in parts):
            ids += [*part, mask]
            places.append(len(ids) - 1)
        return ids + self.tokenizer.encode(last), places

    def _rows(self, number: int, text: str) -> list[Input]:
        (ids, places), frame = self._encode(text), self.tokenizer.frame
        if not places:
            raise UserError(f"Input {number + 1} has no gap to fill. Mark one with [MASK].")
        room = max(self.context - len(frame([])[0]), 1)
        starts = (max(min(place - room // 2, len(ids) - room), 0) for place in places)
        return [
            {"ids": frame(ids[start : start + room])[0], "place": len(frame.before) + place - start}
            for start, place in zip(starts, places, strict=True)
        ]

    def assess(
        self, model: Any, mesh: Mesh, examples: Sequence[Record], loss: float
    ) -> tuple[Scores, Samples]:
        return {"perplexity": perplexity(loss)}, []

    def samples(self, model: Any, mesh: Mesh, examples: Sequence[Record]) -> Samples:
        texts = []
        for (text,) in examples[:10]:
            space = " " if len(text[:300].split()) > 1 else ""  # A protein has letters for words.
            parts = text[:300].split()[:20] if space else list(text[:40])
            parts[len(parts) // 2] = "[MASK]"
            texts.append(space.join(parts))
        results = self.predict(model, mesh, dict(enumerate(texts)), self.setup.decode)
        return [{"text": t, "output": r["text"]} for t, r in zip(texts, results, strict=True)]


@jax.jit
def _likeliest(model: TextEncoder, batch: Batch) -> Any:
    hidden = model.hidden(batch["ids"], batch["real"])
    at_gaps = gather_positions(hidden, batch["place"][:, None])[:, 0]
    best = jax.lax.top_k(jax.nn.softmax(model.logits(at_gaps)), CANDIDATES)
    return jax.tree.map(sharding.constrain, tuple(best))
