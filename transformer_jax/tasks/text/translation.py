"""Translation: pairs of texts, an encoder-decoder, and BLEU."""

import functools
import itertools
import logging
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
from jax.sharding import Mesh

from transformer_jax.data.formats import sources
from transformer_jax.data.formats.tables import Record
from transformer_jax.data.pipeline import holdout, unknown_characters
from transformer_jax.data.pipeline.corpus import Corpus
from transformer_jax.data.pipeline.examples import Pairs, Selection
from transformer_jax.data.pipeline.store import Store
from transformer_jax.data.tokenizers import scripts, sentences
from transformer_jax.data.tokenizers.spelling import spell
from transformer_jax.data.tokenizers.tokenizer import Tokenizer
from transformer_jax.errors import UserError
from transformer_jax.hardware.compute import Compute
from transformer_jax.inference.config import DecodeConfig
from transformer_jax.inference.requests import Output
from transformer_jax.inference.scoring import Target, score_targets
from transformer_jax.layers.attention.multi_head import Vectors
from transformer_jax.layers.dropout import Key
from transformer_jax.models.cost import Work
from transformer_jax.models.recurrent import RecurrentEncoderDecoder
from transformer_jax.models.text import EncoderDecoder
from transformer_jax.tasks import attention_views
from transformer_jax.tasks.attention_views import View
from transformer_jax.tasks.base import (
    Batch,
    Result,
    Samples,
    Scores,
    sample_indices,
    text_or_pair,
    texts_of,
)
from transformer_jax.tasks.text import generation, results
from transformer_jax.tasks.text.batching import Batching, RecordMask, WholeExamples, check_skipped
from transformer_jax.tasks.text.corpus_task import CorpusTask
from transformer_jax.utils.flax import nnx

log = logging.getLogger(__name__)

SAMPLE_PAIRS = 300
"""How many pairs are sampled to decide whether a corpus consists of single sentences."""
PLAIN_SENTENCE = re.compile(r"[\w ,'-]*+\W*+")
"""Words with no mark between them that could end a sentence. Such a text needs no splitter."""
Seq2Seq = EncoderDecoder | RecurrentEncoderDecoder


class Part(NamedTuple):
    """A piece of an input, such as a sentence, that is translated by itself."""

    text: str
    ids: list[int]


class Translation(CorpusTask[Seq2Seq]):
    name = "translation"
    aliases: ClassVar[tuple[str, ...]] = ("text2text-generation",)
    body = "encoder-decoder"
    fields = sources.PAIRS
    reads_whole_source = True
    """If False, a source may be truncated, or have unknown characters, and still be trained on."""

    @classmethod
    def learn(cls, corpus: Corpus, facts: dict[str, Any]) -> dict[str, Any]:
        store = corpus.train
        sampled = np.unique(np.linspace(0, corpus.examples - 1, SAMPLE_PAIRS).astype(int))
        lengths = store.lengths[sampled]
        ids = np.split(store.read(store.starts[sampled], lengths.sum(axis=1)), np.cumsum(lengths))
        texts = [corpus.tokenizer.decode(text_ids.tolist()) for text_ids in ids[:-1]]
        return cls.sentence_facts(list(zip(texts[::2], texts[1::2], strict=True)))

    @classmethod
    def sentence_facts(cls, pairs: Sequence[Record]) -> dict[str, Any]:
        """Whether these are pairs of sentences, and which language's rules split the sources."""
        sides = [[pair[side] for pair in pairs] for side in range(2)]
        languages = list(map(sentences.best_language, sides))
        by_sentence = all(map(sentences.are_sentences, sides, languages))
        return {"by_sentence": by_sentence, "sentence_rules": languages[0]}

    def build(self, rngs: nnx.Rngs, compute: Compute) -> Seq2Seq:
        return self.kind(self.setup.model, self.vocabulary, compute=compute, rngs=rngs)

    @property
    def kind(self) -> type[EncoderDecoder] | type[RecurrentEncoderDecoder]:
        return RecurrentEncoderDecoder if self.setup.model.recurrent else EncoderDecoder

    def hidden(self, model: Seq2Seq, batch: Batch, dropout_key: Key) -> Vectors:
        segment_ids = batch["source_segments"], batch["segments"]
        return model.hidden(batch["source"], batch["inputs"], *segment_ids, dropout_key=dropout_key)

    def work(self, batch: Batch) -> Work:
        source, target = batch["source"].shape[1], batch["inputs"].shape[1]
        return self.kind.work(self.setup.model, self.vocabulary, source, target)

    @functools.cached_property
    def openings(self) -> tuple[list[int], list[int]]:
        """The ids before each source and each target: `data.prefix`, and special tokens."""
        published = "decoder_start_token" in self.tokenizer.settings
        frame = self.tokenizer.frame.before if published else []
        source = frame + self.tokenizer.encode(self.setup.data.prefix.strip())
        if len(source) >= max(self.context - 1, 1):
            raise UserError(f"data.prefix fills model.context={self.context}. Shorten it.")
        return source, frame

    @property
    def batching(self) -> Batching:
        def pairs(store: Store, selection: Selection) -> Pairs:
            return Pairs(store, self.tokenizer, self.context, selection, self.openings)

        is_synthetic = self.setup.data.train == "synthetic"
        return WholeExamples(
            self.setup,
            pairs,
            truncation="cut to it for the loss",
            arrays=("source", "source_segments", "inputs", "targets", "segments"),
            truncate_in_training=is_synthetic or not self.reads_whole_source,
            unusable=self._with_unknown_characters,
        )

    def _with_unknown_characters(self, store: Store) -> RecordMask:
        """The pairs with characters that the tokenizer lacks. Too many of them are an error."""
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
            return none  # The text has the unknown token itself, such as a literal <unk>.
        reason = f"have characters that the tokenizer cannot spell, such as {characters}"
        advice = "Start from a model whose vocabulary has them, or train one from scratch"
        check_skipped(garbled, data.max_skipped, reason, advice)
        return garbled

    def default_limit(self, source_length: int) -> int:
        """The most new tokens, if the settings give no limit."""
        return max(3 * source_length + 10, 64)

    def decode_settings(self, decode: DecodeConfig) -> DecodeConfig:
        """The decoding settings with this model's end tokens and banned tokens filled in."""
        fine_tuned = bool(self.setup.model.pretrained)
        return generation.with_special_tokens(decode, self.tokenizer, fine_tuned)

    @property
    def _max_part_length(self) -> int:
        return max(self.context - len(self.openings[0]) - 1, 1)

    def _source(self, ids: Sequence[int]) -> list[int]:
        return [*self.openings[0], *ids, self.tokenizer.end]

    def _prompt(self, number: int, ids: Sequence[int], decode: DecodeConfig) -> generation.Prompt:
        source = np.array(self._source(ids))
        limit = min(decode.limit(1, self.default_limit(len(source))), self.context)
        return generation.Prompt([self.tokenizer.start], limit, number, source)

    def _split(self, texts: Mapping[int, str], decode: DecodeConfig) -> list[list[Part]]:
        """The parts of each numbered text. A blank text has none."""
        wholes = map(Part, texts.values(), self.tokenizer.encode_batch(texts.values()))
        max_length = self._max_part_length
        return [
            self.parts_of(number, whole, max_length, decode) if whole.text.strip() else []
            for number, whole in zip(texts, wholes, strict=True)
        ]

    def predict(
        self,
        model: Seq2Seq,
        mesh: Mesh,
        inputs: Mapping[int, Any],
        decode: DecodeConfig,
        on_text: generation.OnText | None = None,
    ) -> list[Result]:
        """Splits each input into parts, translates all the parts together, and joins them again.

        An input is a text, or a pair of a text and the start of its translation.
        """
        decode, tokenizer = self.decode_settings(decode), self.tokenizer
        pairs = {number: text_or_pair(number, item) for number, item in inputs.items()}
        split = self._split({number: text for number, (text, _) in pairs.items()}, decode)
        prompts: list[generation.Prompt] = []
        prefixes: dict[int, str] = {}
        for (number, (_, prefix)), parts in zip(pairs.items(), split, strict=True):
            if parts and (prefix := prefix or decode.target_prefix) and prefix.strip():
                prefixes |= enumerate(_target_sentences(prefix, len(parts)), len(prompts))
            prompts += [self._prompt(number, part.ids, decode) for part in parts]
        if prefixes:
            prompts = self._with_prefixes(model, mesh, prompts, prefixes, decode)
        outputs = generation.generate_texts(model, mesh, tokenizer, prompts, decode, on_text)

        unfinished = sum(not best.has_ended for best, *_ in outputs)
        if unfinished and not (decode.max_new_tokens or decode.max_length):
            log.warning("%d output(s) did not end, and stop at the length limit.", unfinished)
        remaining = iter(outputs)
        return [
            results.generated(
                tokenizer, [next(remaining) for _ in parts], decode, functools.partial(_join, parts)
            )
            for parts in split
        ]

    def _with_prefixes(
        self,
        model: Seq2Seq,
        mesh: Mesh,
        prompts: list[generation.Prompt],
        prefixes: Mapping[int, str],
        decode: DecodeConfig,
    ) -> list[generation.Prompt]:
        """The prompts, of which those at some indices go on with a given text, which is scored."""
        prompts, targets = list(prompts), []
        for index, ids in zip(
            prefixes, self.tokenizer.encode_batch(prefixes.values()), strict=True
        ):
            prompt, ids = prompts[index], [*self.openings[1], *ids]
            if len(ids) >= self.context:
                raise UserError(
                    f"The prefix of input {prompt.number + 1} fills model.context={self.context}. "
                    "Shorten it."
                )
            targets.append(Target(prompt.ids, ids, np.asarray(prompt.source).tolist()))
        found = zip(prefixes, targets, score_targets(model, mesh, targets), strict=True)
        for index, (start, tokens, _), logprobs in found:
            limit = decode.limit(1 + len(tokens), prompts[index].limit)
            prompts[index] = prompts[index]._replace(
                ids=[*start, *tokens],
                limit=min(limit, self.context - len(tokens)),
                prefix=Output(list(tokens), logprobs),
            )
        return prompts

    def score(
        self, model: Seq2Seq, mesh: Mesh, inputs: Mapping[int, Any], decode: DecodeConfig
    ) -> list[Result]:
        """A target is scored with its end token, and by sentence if it is translated that way."""
        tokenizer, texts, translations = self.tokenizer, {}, []
        for number, item in inputs.items():
            texts[number], translation = text_or_pair(number, item)
            if translation is None:
                raise UserError(
                    f"Input {number + 1} has no target. Give a source, a tab and its target, or in "
                    "Python, a pair."
                )
            translations.append(translation)
        split = self._split(texts, decode)
        aligned = list(map(self._aligned, texts, texts.values(), split, translations))
        flat = list(itertools.chain.from_iterable(aligned))
        encoded = tokenizer.encode_batch(translation for _, translation in flat)
        targets = [
            Target(
                [tokenizer.start], [*self.openings[1], *ids, tokenizer.end], self._source(source)
            )
            for (source, _), ids in zip(flat, encoded, strict=True)
        ]
        if too_long := sum(len(target.tokens) > self.context for target in targets):
            message = "%d target(s) exceed model.context=%d, and are read through a sliding window."
            log.warning(message, too_long, self.context)
        found = zip(targets, score_targets(model, mesh, targets), strict=True)
        scores = (generation.Generation("", list(x.tokens), logprobs) for x, logprobs in found)
        return [results.scored(tokenizer, [next(scores) for _ in x], decode) for x in aligned]

    def _aligned(
        self, number: int, text: str, parts: list[Part], translation: str
    ) -> list[tuple[list[int], str]]:
        """Each part's ids with its sentence of the translation, or else the two texts whole."""
        if len(parts) == 1:
            return [(parts[0].ids, translation)]
        if parts and len(translated := sentences.split(translation)) == len(parts):
            return [(part.ids, x.strip()) for part, x in zip(parts, translated, strict=True)]
        if len(ids := self.tokenizer.encode(text)) <= self._max_part_length:
            return [(ids, translation)]
        message = "Input %d gets no score, since its source is longer than model.context=%d tokens."
        log.warning(message, number + 1, self.context)
        return []

    def stream(
        self,
        model: Seq2Seq,
        mesh: Mesh,
        given: Any,
        decode: DecodeConfig,
        write: Callable[[str], Any],
    ) -> None:
        predict = functools.partial(self.predict, model, mesh, {0: given}, decode)
        generation.stream_text(predict, write)

    def attention(self, model: Seq2Seq, mesh: Mesh, given: Any, decode: DecodeConfig) -> list[View]:
        """Each row of cross-attention is labelled with the token that it predicted."""
        tokenizer, (text,) = self.tokenizer, texts_of({0: given})
        source = self._source(ids := tokenizer.encode(text))
        attention_views.check_length(len(source), self.context)
        # The decoder reads at least the start token, so there is always one row to label.
        decode = self.decode_settings(decode).replace(stop=())
        if decode.limit(1, 1) < 1:
            decode = decode.replace(max_new_tokens=1, max_length=None)
        prompt = self._prompt(0, ids, decode)
        prompt = prompt._replace(limit=min(prompt.limit, attention_views.MAX_TOKENS))
        output = generation.generate_texts(model, mesh, tokenizer, [prompt], decode)[0][0].ids
        decoder_input = [tokenizer.start, *output[:-1]]
        weights = attention_views.weights_of_one(model, [source, decoder_input])
        read, fed, predicted = (spell(tokenizer, ids) for ids in (source, decoder_input, output))
        return attention_views.labelled(
            weights, encoder=(read, read), decoder=(fed, fed), cross=(predicted, read)
        )

    def parts_of(
        self, number: int, whole: Part, max_length: int, decode: DecodeConfig
    ) -> list[Part]:
        """The whole text, or its sentences if it is too long or the model knows only sentences."""
        by_sentence = decode.by_sentence
        if by_sentence is None:
            by_sentence = self.facts.get("by_sentence", False)
        fits = len(whole.ids) <= max_length
        if fits and (not by_sentence or PLAIN_SENTENCE.fullmatch(whole.text)):
            return [whole]
        pieces = sentences.split(whole.text, self.facts.get("sentence_rules", "en"))
        encoded = self.tokenizer.encode_batch(map(str.strip, pieces)) if pieces[1:] else [whole.ids]
        parts = [p for x in map(Part, pieces, encoded) for p in self._shortened(x, max_length)]
        if not by_sentence or len(parts) > len(pieces):
            message = "Input %d is longer than model.context=%d tokens, and is read in %d parts."
            log.warning(message, number + 1, self.context, len(parts))
        return parts

    def _shortened(self, part: Part, max_length: int) -> list[Part]:
        """A sentence that is too long is halved between words, until the halves fit."""
        if len(part.ids) <= max_length:
            return [part]
        if len(words := part.text.split()) < 2:
            return [
                Part("", part.ids[i : i + max_length]) for i in range(0, len(part.ids), max_length)
            ]
        halves = " ".join(words[: len(words) // 2]), " ".join(words[len(words) // 2 :])
        encoded = map(Part, halves, self.tokenizer.encode_batch(halves))
        return [shorter for half in encoded for shorter in self._shortened(half, max_length)]

    def assess(
        self, model: Seq2Seq, mesh: Mesh, examples: Sequence[Record], loss: float
    ) -> tuple[Scores, Samples]:
        texts, references = ([record[side] for record in examples] for side in range(2))
        found = self.predict(model, mesh, dict(enumerate(texts)), self.setup.decode)
        outputs = [result["text"] for result in found]
        scores, _ = super().assess(model, mesh, examples, loss)
        return scores | self.compare(outputs, references), [
            {"source": texts[i][:1000], "output": outputs[i], "reference": references[i]}
            for i in sample_indices(len(texts))
        ]

    def compare(self, outputs: list[str], references: list[str]) -> Scores:
        """Corpus BLEU and chrF."""
        from sacrebleu.metrics import BLEU, CHRF

        tokenize = self.setup.data.bleu_tokenizer or scripts.bleu_tokenizer(references)
        bleu = BLEU(tokenize=tokenize, force=True)
        return {
            "bleu": bleu.corpus_score(outputs, [references]).score,
            "chrf": CHRF().corpus_score(outputs, [references]).score,
            "signature": str(bleu.get_signature()),
        }

    def for_export(self) -> tuple[str, Tokenizer, DecodeConfig]:
        tokenizer = generation.with_frame(self.tokenizer, self.openings[1], [self.tokenizer.end])
        decode = self.decode_settings(self.setup.decode)
        if not (decode.max_new_tokens or decode.max_length):  # transformers would stop after 20.
            decode = decode.replace(
                max_new_tokens=min(self.default_limit(self.context), self.context)
            )
        return self.name, tokenizer, decode


def _join(parts: Sequence[Part], outputs: list[str]) -> str:
    if len(outputs) == 1:
        return outputs[0]
    return sentences.join([(part.text, x) for part, x in zip(parts, outputs, strict=False)])


def _target_sentences(prefix: str, count: int) -> list[str]:
    """A prefix in at most `count` sentences. A space at its end belongs to the next token."""
    pieces = sentences.split(prefix) if count > 1 else [prefix]
    return [x.strip() for x in (*pieces[: count - 1], "".join(pieces[count - 1 :])) if x.strip()]
