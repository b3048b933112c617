"""Masked language modelling: pre-training an encoder, and filling in words."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import jax
from jax.sharding import Mesh

from transformer_jax import sharding
from transformer_jax.data.formats import sources
from transformer_jax.data.formats.tables import Record
from transformer_jax.data.tokenizers.tokenizer import Tokenizer
from transformer_jax.errors import UserError
from transformer_jax.hardware.compute import Compute
from transformer_jax.inference.batching import Input
from transformer_jax.inference.config import DecodeConfig
from transformer_jax.inference.encoders import run_encoder
from transformer_jax.layers.attention.multi_head import Vectors
from transformer_jax.layers.block import gather_positions
from transformer_jax.layers.dropout import Key
from transformer_jax.models.cost import Work
from transformer_jax.models.encoder import TextEncoder
from transformer_jax.tasks.attention_views import View
from transformer_jax.tasks.base import Batch, Result, Samples
from transformer_jax.tasks.inputs import texts_of
from transformer_jax.tasks.text.batching import Batching, MaskedDocuments
from transformer_jax.tasks.text.corpus_task import CorpusTask
from transformer_jax.tasks.text.encoder_inputs import attention_on_ids, max_text_length
from transformer_jax.utils.flax import nnx

GAP = re.compile(r"\[MASK\]|<mask>")
CANDIDATES = 5


class MaskedLanguageModelling(CorpusTask[TextEncoder]):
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
        model = self.setup.model
        return TextEncoder.work(model, self.vocabulary + model.width, batch["inputs"].shape[1])

    @property
    def batching(self) -> Batching:
        return MaskedDocuments(self.setup, self.tokenizer)

    def hidden(self, model: TextEncoder, batch: Batch, dropout_key: Key) -> Vectors:
        return model.hidden(batch["inputs"], batch["segments"], dropout_key=dropout_key)

    def predict(
        self, model: TextEncoder, mesh: Mesh, inputs: Mapping[int, Any], decode: DecodeConfig
    ) -> list[Result]:
        """Each gap is predicted separately from the text around it, with the others masked."""
        texts = texts_of(inputs)
        rows = [row for number in inputs for row in self._rows(number, inputs[number])]
        predictions = iter(run_encoder(_top_candidates, model, mesh, rows))
        results = []
        for text in texts:
            filled, *rest = GAP.split(text)
            gaps = [list(map(self._candidate, *next(predictions))) for _ in rest]
            for candidates, part in zip(gaps, rest, strict=True):
                filled += candidates[0]["token"] + part
            results.append({"text": filled, "candidates": gaps})
        return results

    def _candidate(self, probability: float, token: int) -> dict[str, Any]:
        word = self.tokenizer.decode([token]).strip().removeprefix("##")
        return {"token": word, "score": float(probability)}

    def attention(
        self, model: TextEncoder, mesh: Mesh, given: Any, decode: DecodeConfig
    ) -> list[View]:
        return attention_on_ids(model, self.tokenizer, [self._encode(*texts_of({0: given}))[0]])

    def _encode(self, text: str) -> tuple[list[int], list[int]]:
        """The ids, and the positions of the gaps among them."""
        if (mask := self.tokenizer.role("mask_token")) is None:
            return self.tokenizer.encode(text), []
        *parts, last = GAP.split(text)
        ids, positions = [], []
        # The space before a gap belongs to the token that fills it.
        for part in self.tokenizer.encode_batch(part.removesuffix(" ") for part in parts):
            ids += [*part, mask]
            positions.append(len(ids) - 1)
        return ids + self.tokenizer.encode(last), positions

    def _rows(self, number: int, text: str) -> list[Input]:
        (ids, positions), frame = self._encode(text), self.tokenizer.frame
        if not positions:
            raise UserError(f"Input {number + 1} has no gap to fill. Mark one with [MASK].")
        max_length = max_text_length(self.tokenizer, self.context)
        starts = (
            max(min(position - max_length // 2, len(ids) - max_length), 0) for position in positions
        )
        return [
            {
                "ids": frame(ids[start : start + max_length])[0],
                "gap": len(frame.before) + position - start,
            }
            for start, position in zip(starts, positions, strict=True)
        ]

    def samples(self, model: TextEncoder, mesh: Mesh, examples: Sequence[Record]) -> Samples:
        texts = []
        for (text,) in examples[:10]:
            space = " " if len(text[:300].split()) > 1 else ""  # A protein has letters for words.
            parts = text[:300].split()[:20] if space else list(text[:40])
            parts[len(parts) // 2] = "[MASK]"
            texts.append(space.join(parts))
        results = self.predict(model, mesh, dict(enumerate(texts)), self.setup.decode)
        return [{"text": t, "output": r["text"]} for t, r in zip(texts, results, strict=True)]


@jax.jit
def _top_candidates(model: TextEncoder, batch: Batch) -> Any:
    hidden = model.hidden(batch["ids"], batch["real"])
    at_gaps = gather_positions(hidden, batch["gap"][:, None])[:, 0]
    best = jax.lax.top_k(jax.nn.softmax(model.logits(at_gaps)), CANDIDATES)
    return jax.tree.map(sharding.constrain, tuple(best))
