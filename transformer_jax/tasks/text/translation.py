"""Translation: pairs of texts, an encoder-decoder, and BLEU."""

import functools
import itertools
import logging
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
from jax.sharding import Mesh
from jaxtyping import Bool

from transformer_jax.data.formats import sources
from transformer_jax.data.formats.tables import Record
from transformer_jax.data.pipeline import holdout, unknown_characters
from transformer_jax.data.pipeline.batches import Batches, BatchSize, ExampleBatches
from transformer_jax.data.pipeline.corpus import Corpus
from transformer_jax.data.pipeline.examples import ALL, Kept, Pairs
from transformer_jax.data.pipeline.store import Numbers, Store
from transformer_jax.data.tokenizers import scripts, sentences
from transformer_jax.data.tokenizers.spelling import spell
from transformer_jax.data.tokenizers.tokenizer import Tokenizer
from transformer_jax.errors import UserError
from transformer_jax.hardware.compute import Compute
from transformer_jax.inference.config import DecodeConfig
from transformer_jax.inference.generate import generate_all
from transformer_jax.layers.attention.multi_head import Vectors
from transformer_jax.layers.dropout import Key
from transformer_jax.models.cost import Pass, RecurrentWork, Work
from transformer_jax.models.recurrent import RecurrentEncoderDecoder
from transformer_jax.models.text import EncoderDecoder
from transformer_jax.tasks import attention_views
from transformer_jax.tasks.base import Batch, Samples, Scores, some, texts_of
from transformer_jax.tasks.text import row_lengths
from transformer_jax.tasks.text.corpus_task import perplexity
from transformer_jax.tasks.text.generation import GenerationTask, OnText, has_ended
from transformer_jax.utils.flax import nnx

log = logging.getLogger(__name__)

SAMPLE_PAIRS = 300
"""From this many pairs it is judged whether a corpus is one of sentences."""


class Part(NamedTuple):
    """What the model reads of an input at one time."""

    text: str
    ids: list[int]


class Translation(GenerationTask):
    name = "translation"
    aliases: ClassVar[tuple[str, ...]] = ("text2text-generation",)
    body = "encoder-decoder"
    fields = sources.PAIRS
    arrays = ("source", "source_segments", "inputs", "targets", "segments")
    reads_whole_source = True
    """Otherwise a source may lose its end, or a character, and still be trained on."""

    @classmethod
    def learn(cls, text: Corpus, facts: dict[str, Any]) -> dict[str, Any]:
        store = text.train
        chosen = np.unique(np.linspace(0, text.examples - 1, SAMPLE_PAIRS).astype(int))
        lengths = store.lengths[chosen]
        ids = np.split(store.read(store.starts[chosen], lengths.sum(axis=1)), np.cumsum(lengths))
        texts = [text.tokenizer.decode(own.tolist()) for own in ids[:-1]]
        return cls.sentence_facts(list(zip(texts[::2], texts[1::2], strict=True)))

    @classmethod
    def sentence_facts(cls, pairs: Sequence[Record]) -> dict[str, Any]:
        """Whether these are pairs of sentences, and whose rules for sentences suit the sources."""
        sides = [[pair[side] for pair in pairs] for side in range(2)]
        languages = list(map(sentences.best_language, sides))
        by_sentence = all(map(sentences.are_sentences, sides, languages))
        return {"by_sentence": by_sentence, "sentence_rules": languages[0]}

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

    def example_lengths(self, store: Store) -> Numbers:
        return (store.lengths + np.array(list(map(len, self.openings)), np.int32)).max(axis=1)

    def training_batches(self, text: Corpus, size: BatchSize, seed: int) -> Batches:
        skipped = self._unspellable(text.train)
        if self.reads_whole_source and self.setup.data.train != "synthetic":
            skipped = skipped | self.skipped(text.train)
        else:
            self.report_cut(text.train, "cut to it")
        return self._batches(text.train, ~skipped if skipped.any() else ALL, size, seed)

    def batches(self, examples: Sequence[Record], size: BatchSize) -> Batches:
        store = self.store(examples)
        self.report_cut(store, "cut to it for the loss")
        return self._batches(store, ALL, size, 0)

    def _batches(self, store: Store, kept: Kept, size: BatchSize, seed: int) -> Batches:
        pairs = Pairs(store, self.tokenizer, self.context, kept, self.openings)
        return ExampleBatches(pairs, size, self.context, self.setup.data.pack, seed)

    def _unspellable(self, store: Store) -> Bool[np.ndarray, "records"]:
        """The pairs that the tokenizer would garble, if the user allows for skipping so many."""
        data, unknown = self.setup.data, self.tokenizer.unknown
        first_side, none = 0 if self.reads_whole_source else 1, np.zeros(len(store.lengths), bool)
        if unknown is None or holdout.version_of(self.facts) == 1:
            return none
        garbled: Any = np.any(unknown_characters.texts_with(store, unknown)[:, first_side:], axis=1)
        if not garbled.any():
            return none
        shards = sources.open_shards(data.training_path, data, self.fields)
        records = itertools.chain.from_iterable(shard.records() for shard in shards)
        texts = (text for record in records for text in record[first_side:])
        if not (characters := unknown_characters.name_some(self.tokenizer, texts)):
            return none  # The text spells the unknown token, and means it.
        reason = f"have characters that the tokenizer cannot spell, such as {characters}"
        advice = "Start from a model whose vocabulary has them, or train one from scratch"
        row_lengths.check_skipped(garbled, data.max_skipped, reason, advice)
        return garbled

    def write(
        self,
        model: Any,
        mesh: Mesh,
        inputs: Mapping[int, Any],
        decode: DecodeConfig,
        hear: OnText | None = None,
    ) -> list[str]:
        opening = self.openings[0]
        room = max(self.context - len(opening) - 1, 1)
        owners: list[int] = []
        parts: list[Part] = []
        for number, text in zip(inputs, texts_of(inputs), strict=True):
            found = self.parts_of(number, text, room, decode) if text.strip() else []
            owners += [number] * len(found)
            parts += found
        framed = [[*opening, *part.ids, self.tokenizer.end] for part in parts]
        limits = [min(decode.limit(1, self.usual_limit(len(ids))), self.context) for ids in framed]
        listener = self.listener([], decode, hear)
        start = self.tokenizer.start
        outputs = generate_all(model, mesh, framed, limits, owners, start, decode, listener)

        texts: dict[int, list[tuple[str, str]]] = {number: [] for number in inputs}
        for owner, part, ids in zip(owners, parts, outputs, strict=True):
            texts[owner].append((part.text, self.text_after([], ids, decode)))
        unended = sum(not has_ended(ids, decode) for ids in outputs)
        if unended and not (decode.max_new_tokens or decode.max_length):
            log.warning("%d output(s) did not end, and stop at the length limit.", unended)
        return list(map(sentences.join, texts.values()))

    def attention(
        self, model: Any, mesh: Mesh, given: Any, decode: DecodeConfig
    ) -> list[attention_views.View]:
        """A row of cross-attention bears the name of the token that it went on to write."""
        tokenizer, (text,) = self.tokenizer, texts_of({0: given})
        source = [*self.openings[0], *tokenizer.encode(text), tokenizer.end]
        attention_views.check_length(len(source), self.context)
        limit = decode.limit(1, self.usual_limit(len(source)))
        limits = [max(min(limit, self.context, attention_views.MOST_TOKENS), 1)]
        how = tokenizer.start, self.completed(decode)
        (output,) = generate_all(model, mesh, [source], limits, [0], *how)
        fed = [tokenizer.start, *output[:-1]]
        weights = attention_views.weights_of_one(model, [source, fed])
        read, before, written = (spell(tokenizer, ids) for ids in (source, fed, output))
        return attention_views.labelled(
            weights, encoder=(read, read), decoder=(before, before), cross=(written, read)
        )

    def usual_limit(self, source: int) -> int:
        return max(3 * source + 10, 64)

    def parts_of(self, number: int, text: str, room: int, decode: DecodeConfig) -> list[Part]:
        """The whole text, or its sentences if the model knows only those or has no room for it."""
        by_sentence = decode.by_sentence
        if by_sentence is None:
            by_sentence = self.facts.get("by_sentence", False)
        if not by_sentence and len(ids := self.tokenizer.encode(text)) <= room:
            return [Part(text, ids)]
        found = sentences.split(text, self.facts.get("sentence_rules", "en"))
        encoded = self.tokenizer.encode_batch(map(str.strip, found) if found[1:] else [text])
        parts = [p for whole in map(Part, found, encoded) for p in self._shortened(whole, room)]
        if not by_sentence or len(parts) > len(found):
            message = "Input %d is longer than model.context=%d tokens, and is read in %d parts."
            log.warning(message, number + 1, self.context, len(parts))
        return parts

    def _shortened(self, part: Part, room: int) -> list[Part]:
        """A sentence that is too long is halved between words, until the halves fit."""
        if len(part.ids) <= room:
            return [part]
        if len(words := part.text.split()) < 2:
            return [Part("", part.ids[i : i + room]) for i in range(0, len(part.ids), room)]
        halves = " ".join(words[: len(words) // 2]), " ".join(words[len(words) // 2 :])
        encoded = map(Part, halves, self.tokenizer.encode_batch(halves))
        return [shorter for half in encoded for shorter in self._shortened(half, room)]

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

        tokenize = self.setup.data.bleu_tokenizer or scripts.bleu_tokenizer(references)
        bleu = BLEU(tokenize=tokenize, force=True)
        return {
            "bleu": bleu.corpus_score(outputs, [references]).score,
            "chrf": CHRF().corpus_score(outputs, [references]).score,
            "signature": str(bleu.get_signature()),
        }

    def for_export(self) -> tuple[str, Tokenizer, DecodeConfig]:
        tokenizer = self.framing(self.openings[1], [self.tokenizer.end])
        decode = self.completed(self.setup.decode)
        if not (decode.max_new_tokens or decode.max_length):  # transformers would stop after 20.
            decode = decode.replace(
                max_new_tokens=min(self.usual_limit(self.context), self.context)
            )
        return self.name, tokenizer, decode
