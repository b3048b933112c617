"""Translation: pairs of texts, an encoder-decoder, and BLEU."""

import logging
import re
from collections.abc import Mapping, Sequence
from typing import Any

from jax.sharding import Mesh

from transformer_jax._flax import nnx
from transformer_jax.data import sources
from transformer_jax.data.batches import Batches, BatchSize, ExampleBatches
from transformer_jax.data.corpus import Corpus
from transformer_jax.data.examples import Pairs
from transformer_jax.data.store import MemoryStore
from transformer_jax.data.tables import Record
from transformer_jax.decoding.config import DecodeConfig
from transformer_jax.decoding.generate import generate_all
from transformer_jax.errors import UserError
from transformer_jax.hardware import Compute
from transformer_jax.layers.attention import Vectors
from transformer_jax.layers.dropout import Key
from transformer_jax.models.cost import Pass, Work
from transformer_jax.models.text import EncoderDecoder
from transformer_jax.tasks.base import Batch, Scores
from transformer_jax.tasks.text import TextTask, perplexity

log = logging.getLogger(__name__)


class Translation(TextTask):
    name = "translation"
    fields = sources.PAIRS
    arrays = ("source", "source_segments", "inputs", "targets", "segments")

    def build(self, rngs: nnx.Rngs, compute: Compute) -> EncoderDecoder:
        return EncoderDecoder(self.setup.model, self.tokenizer.size, compute=compute, rngs=rngs)

    def hidden(self, model: EncoderDecoder, batch: Batch, dropout_key: Key) -> Vectors:
        segments = batch["source_segments"], batch["segments"]
        return model.hidden(batch["source"], batch["inputs"], *segments, dropout_key=dropout_key)

    def work(self, batch: Batch) -> Work:
        model, source, target = self.setup.model, batch["source"].shape[1], batch["inputs"].shape[1]
        decoder = Pass(model.decoder_layers or model.layers, target, source)
        return Work(model, self.tokenizer.size, (Pass(model.layers, source), decoder))

    def training_batches(self, text: Corpus, size: BatchSize, seed: int) -> Batches:
        pairs = Pairs(text.train, self.tokenizer, self.context, cut=False)
        if not len(pairs.lengths):
            raise UserError(f"Every pair is longer than model.context={self.context}. Raise it.")
        if pairs.too_long:
            log.warning(
                "Skipped %s training pair(s) longer than model.context=%d tokens.",
                f"{pairs.too_long:,}",
                self.context,
            )
        return ExampleBatches(pairs, size, self.context, self.setup.data.pack, seed)

    def batches(self, examples: Sequence[Record], size: BatchSize) -> Batches:
        pairs = Pairs(MemoryStore(examples, self.tokenizer), self.tokenizer, self.context, cut=True)
        if pairs.too_long:
            log.warning(
                "%d pair(s) to score are longer than model.context: the loss counts their first "
                "%d tokens, and BLEU all of them.",
                pairs.too_long,
                self.context,
            )
        return ExampleBatches(pairs, size, self.context, self.setup.data.pack)

    def predict(
        self, model: Any, mesh: Mesh, inputs: Mapping[int, str], decode: DecodeConfig
    ) -> list[dict[str, Any]]:
        owners: list[int] = []
        parts: list[list[int]] = []
        for index, ids in zip(inputs, self.tokenizer.encode_batch(inputs.values()), strict=True):
            found = self._split(inputs[index], ids) if inputs[index].strip() else []
            if len(found) > 1:
                log.warning(
                    "Input %d is longer than model.context=%d tokens, so it is translated in %d "
                    "parts.",
                    *(index + 1, self.context, len(found)),
                )
            owners += [index] * len(found)
            parts += [[*part, self.tokenizer.end] for part in found]
        limits = [min(decode.limit(1, default=3 * len(ids) + 10), self.context) for ids in parts]
        outputs = generate_all(model, mesh, parts, limits, self.special, decode, owners)

        texts: dict[int, list[str]] = {index: [] for index in inputs}
        for owner, ids in zip(owners, outputs, strict=True):
            texts[owner].append(self.tokenizer.decode(self.without_end(ids)))
        unended = sum(ids == self.without_end(ids) for ids in outputs)
        if unended and not (decode.max_new_tokens or decode.max_length):
            log.warning("%d translation(s) did not end, and stop at the length limit.", unended)
        return [{"text": " ".join(pieces)} for pieces in texts.values()]

    def _split(self, text: str, ids: list[int]) -> list[list[int]]:
        """Parts that fit the context: sentences where it has any, or else runs of words."""
        room = max(self.context - 1, 1)
        if len(ids) <= room:
            return [ids]
        pieces = re.split(r"(?<=[.!?؟।])\s+|(?<=[。！？])(?=.)", text.strip())
        if len(pieces) == 1 and len(words := text.split()) > 1:
            pieces = [" ".join(words[: len(words) // 2]), " ".join(words[len(words) // 2 :])]
        if len(pieces) == 1:
            return [ids[start : start + room] for start in range(0, len(ids), room)]
        encoded = zip(pieces, self.tokenizer.encode_batch(pieces), strict=True)
        return [part for piece, own in encoded for part in self._split(piece, own)]

    def assess(
        self, model: Any, mesh: Mesh, examples: Sequence[Record], loss: float
    ) -> tuple[Scores, list[dict[str, str]]]:
        from sacrebleu.metrics import BLEU, CHRF

        texts, references = ([record[side] for record in examples] for side in range(2))
        results = self.predict(model, mesh, dict(enumerate(texts)), self.setup.decode)
        outputs = [result["text"] for result in results]
        bleu = BLEU(tokenize=self.setup.data.bleu_tokenizer, force=True)
        scores = {
            "perplexity": perplexity(loss),
            "bleu": bleu.corpus_score(outputs, [references]).score,
            "chrf": CHRF().corpus_score(outputs, [references]).score,
            "signature": str(bleu.get_signature()),
        }
        shown = range(0, len(texts), max(len(texts) // 10, 1))[:10]
        return scores, [
            {"source": texts[i], "output": outputs[i], "reference": references[i]} for i in shown
        ]
