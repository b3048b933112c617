"""Translation: pairs of texts, an encoder-decoder, and BLEU."""

import functools
import logging
import re
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from jax.sharding import Mesh

from transformer_jax._flax import nnx
from transformer_jax.data import sources
from transformer_jax.data.batches import Batches, BatchSize, ExampleBatches
from transformer_jax.data.corpus import Corpus
from transformer_jax.data.examples import Pairs
from transformer_jax.data.spelling import spell
from transformer_jax.data.store import MemoryStore, Store
from transformer_jax.data.tables import Record
from transformer_jax.data.tokenizer import Tokenizer
from transformer_jax.decoding.config import DecodeConfig
from transformer_jax.decoding.generate import generate_all
from transformer_jax.errors import UserError
from transformer_jax.hardware import Compute
from transformer_jax.layers.attention import Vectors
from transformer_jax.layers.dropout import Key
from transformer_jax.models.cost import Pass, RecurrentWork, Work
from transformer_jax.models.recurrent import RecurrentEncoderDecoder
from transformer_jax.models.text import EncoderDecoder
from transformer_jax.tasks import views
from transformer_jax.tasks.base import Batch, Samples, Scores, some, texts_of
from transformer_jax.tasks.text import perplexity
from transformer_jax.tasks.writing import Hear, WritingTask, has_ended

log = logging.getLogger(__name__)


class Translation(WritingTask):
    name = "translation"
    aliases: ClassVar[tuple[str, ...]] = ("text2text-generation",)
    body = "encoder-decoder"
    fields = sources.PAIRS
    arrays = ("source", "source_segments", "inputs", "targets", "segments")
    trains_on_cut_pairs = False

    def build(self, rngs: nnx.Rngs, compute: Compute) -> nnx.Module:
        kind = RecurrentEncoderDecoder if self.setup.model.recurrent else EncoderDecoder
        return kind(self.setup.model, self.vocabulary, compute=compute, rngs=rngs)

    def hidden(self, model: EncoderDecoder, batch: Batch, dropout_key: Key) -> Vectors:
        segments = batch["source_segments"], batch["segments"]
        return model.hidden(batch["source"], batch["inputs"], *segments, dropout_key=dropout_key)

    def work(self, batch: Batch) -> Work:
        model, source, target = self.setup.model, batch["source"].shape[1], batch["inputs"].shape[1]
        decoder = Pass(model.decoder_layers or model.layers, target, source)
        kind = RecurrentWork if model.recurrent else Work
        return kind(model, self.vocabulary, (Pass(model.layers, source), decoder))

    @functools.cached_property
    def openings(self) -> tuple[list[int], list[int]]:
        """What goes before a source and a target. A published model may expect its frame there."""
        published = "decoder_start_token" in self.tokenizer.settings
        frame = self.tokenizer.frame.before if published else []
        source = frame + self.tokenizer.encode(self.setup.data.prefix.strip())
        if len(source) >= max(self.context - 1, 1):
            raise UserError(f"data.prefix fills model.context={self.context}. Shorten it.")
        return source, frame

    def training_batches(self, text: Corpus, size: BatchSize, seed: int) -> Batches:
        cut = self.trains_on_cut_pairs or self.setup.data.train == "synthetic"
        return self._batches(text.train, size, seed, cut)

    def batches(self, examples: Sequence[Record], size: BatchSize) -> Batches:
        return self._batches(MemoryStore(examples, self.tokenizer), size, 0, cut=True)

    def _batches(self, store: Store, size: BatchSize, seed: int, cut: bool) -> Batches:
        pairs = Pairs(store, self.tokenizer, self.context, cut=cut, openings=self.openings)
        fate = "cut to it for the loss" if cut else "skipped in training"
        self.report_too_long(len(pairs.lengths), pairs.too_long, fate)
        return ExampleBatches(pairs, size, self.context, self.setup.data.pack, seed)

    def write(
        self,
        model: Any,
        mesh: Mesh,
        inputs: Mapping[int, Any],
        decode: DecodeConfig,
        hear: Hear | None = None,
    ) -> list[str]:
        opening = self.openings[0]
        room = max(self.context - len(opening) - 1, 1)
        owners: list[int] = []
        parts: list[list[int]] = []
        for number, ids in zip(inputs, self.tokenizer.encode_batch(texts_of(inputs)), strict=True):
            found = [ids] if len(ids) <= room else self.fit(number, inputs[number], ids, room)
            for part in found if inputs[number].strip() else []:
                owners.append(number)
                parts.append([*opening, *part, self.tokenizer.end])
        limits = [min(decode.limit(1, self.usual_limit(len(ids))), self.context) for ids in parts]
        listener = self.listener([], decode, hear)
        start = self.tokenizer.start
        outputs = generate_all(model, mesh, parts, limits, owners, start, decode, listener)

        texts: dict[int, list[str]] = {number: [] for number in inputs}
        for owner, ids in zip(owners, outputs, strict=True):
            texts[owner].append(self.text_after([], ids, decode))
        unended = sum(not has_ended(ids, decode) for ids in outputs)
        if unended and not (decode.max_new_tokens or decode.max_length):
            log.warning("%d output(s) did not end, and stop at the length limit.", unended)
        return [" ".join(pieces) for pieces in texts.values()]

    def attention(
        self, model: Any, mesh: Mesh, given: Any, decode: DecodeConfig
    ) -> list[views.View]:
        """A row of cross-attention bears the name of the token that it went on to write."""
        tokenizer, (text,) = self.tokenizer, texts_of({0: given})
        source = [*self.openings[0], *tokenizer.encode(text), tokenizer.end]
        views.check_length(len(source), self.context)
        limit = decode.limit(1, self.usual_limit(len(source)))
        limits = [max(min(limit, self.context, views.MOST_TOKENS), 1)]
        how = tokenizer.start, self.completed(decode)
        (output,) = generate_all(model, mesh, [source], limits, [0], *how)
        fed = [tokenizer.start, *output[:-1]]
        weights = views.weights_of_one(model, [source, fed])
        read, before, written = (spell(tokenizer, ids) for ids in (source, fed, output))
        return views.labelled(
            weights, encoder=(read, read), decoder=(before, before), cross=(written, read)
        )

    def usual_limit(self, source: int) -> int:
        return max(3 * source + 10, 64)

    def fit(self, number: int, text: str, ids: list[int], room: int) -> list[list[int]]:
        """The parts in which a source that is too long goes through the model."""
        parts = self._split(text, ids, room)
        message = (
            "Input %d is longer than model.context=%d tokens, so it is translated in %d parts."
        )
        log.warning(message, number + 1, self.context, len(parts))
        return parts

    def _split(self, text: str, ids: list[int], room: int) -> list[list[int]]:
        """Into sentences where it has any, or else into runs of words."""
        if len(ids) <= room:
            return [ids]
        pieces = re.split(r"(?<=[.!?؟।])\s+|(?<=[。！？])(?=.)", text.strip())
        if len(pieces) == 1 and len(words := text.split()) > 1:
            pieces = [" ".join(words[: len(words) // 2]), " ".join(words[len(words) // 2 :])]
        if len(pieces) == 1:
            return [ids[start : start + room] for start in range(0, len(ids), room)]
        encoded = zip(pieces, self.tokenizer.encode_batch(pieces), strict=True)
        return [part for piece, own in encoded for part in self._split(piece, own, room)]

    def assess(
        self, model: Any, mesh: Mesh, examples: Sequence[Record], loss: float
    ) -> tuple[Scores, Samples]:
        texts, references = ([record[side] for record in examples] for side in range(2))
        outputs = self.write(model, mesh, dict(enumerate(texts)), self.completed(self.setup.decode))
        return {"perplexity": perplexity(loss), **self.compare(outputs, references)}, [
            {"source": texts[i][:1000], "output": outputs[i], "reference": references[i]}
            for i in some(len(texts))
        ]

    def compare(self, outputs: list[str], references: list[str]) -> Scores:
        from sacrebleu.metrics import BLEU, CHRF

        bleu = BLEU(tokenize=self.setup.data.bleu_tokenizer, force=True)
        return {
            "bleu": bleu.corpus_score(outputs, [references]).score,
            "chrf": CHRF().corpus_score(outputs, [references]).score,
            "signature": str(bleu.get_signature()),
        }

    def for_export(self) -> tuple[str, Tokenizer, DecodeConfig]:
        tokenizer = self.framing(self.openings[1], [self.tokenizer.end])
        return self.name, tokenizer, self.completed(self.setup.decode)
