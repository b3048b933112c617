"""Translation: pairs of texts, an encoder-decoder, and BLEU."""

import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, Self

import numpy as np
from jax.sharding import Mesh

from transformer_jax.data.config import DataConfig, ResolvedCorpus
from transformer_jax.data.formats import sources
from transformer_jax.data.formats.tables import Record
from transformer_jax.data.pipeline import copying, draws, holdout, unknown_characters
from transformer_jax.data.pipeline.batches import BatchSize
from transformer_jax.data.pipeline.corpus import Corpus
from transformer_jax.data.pipeline.examples import Pairs, Selection
from transformer_jax.data.pipeline.store import MemoryStore, Store
from transformer_jax.data.pipeline.token_stream import RecordEncoder
from transformer_jax.data.tokenizers import casing, sentences
from transformer_jax.data.tokenizers.tokenizer import Tokenizer
from transformer_jax.errors import UserError
from transformer_jax.hardware.compute import Compute
from transformer_jax.inference.config import DecodeConfig
from transformer_jax.layers.attention.multi_head import Vectors
from transformer_jax.layers.dropout import Key
from transformer_jax.models.cost import Work
from transformer_jax.models.recurrent import RecurrentEncoderDecoder
from transformer_jax.models.text import EncoderDecoder
from transformer_jax.tasks.attention_views import View
from transformer_jax.tasks.base import (
    Batch,
    Result,
    Samples,
    Scores,
    Setup,
    TaskAssets,
    TrainingData,
)
from transformer_jax.tasks.inputs import texts_of
from transformer_jax.tasks.text import generation, translation_analysis
from transformer_jax.tasks.text.batching import (
    Batching,
    MakeExamples,
    RecordMask,
    WholeExamples,
    check_skipped,
)
from transformer_jax.tasks.text.corpus_task import CorpusTask
from transformer_jax.tasks.text.glossary import Glossary
from transformer_jax.tasks.text.languages import (
    Direction,
    Languages,
    Openings,
    directions_of,
    new_tokens,
    with_named_languages,
)
from transformer_jax.tasks.text.translation_parts import Splitter
from transformer_jax.tasks.text.translator import Seq2Seq, Translator
from transformer_jax.utils.flax import nnx

SAMPLE_PAIRS = 300
"""How many pairs are sampled to decide whether a corpus consists of single sentences."""
POOL_PASSES = 20
"""Enough pairs are made up for this many passes over a small corpus, before any comes again."""


class Translation(CorpusTask[Seq2Seq]):
    name = "translation"
    aliases: ClassVar[tuple[str, ...]] = ("text2text-generation",)
    body = "encoder-decoder"
    fields = sources.PAIRS
    translates = True
    higher_is_better: ClassVar[tuple[str, ...]] = ("bleu", "chrf")
    keeps_outputs = True
    reads_whole_source = True
    """If False, a source may be truncated, or have unknown characters, and still be trained on."""
    splitter: ClassVar[type[Splitter]] = Splitter

    # Training

    @classmethod
    def prepare(
        cls, setup: Setup, size: BatchSize, seed: int, known: TaskAssets | None
    ) -> tuple[Self, TrainingData]:
        if setup.decode.glossary:  # A mistake in it should show before training.
            Glossary.open(setup.decode.glossary)
        default = None
        if known and known.tokenizer:
            default = Languages(known.tokenizer, known.facts).default_target(setup.decode)
        data = with_named_languages(setup.data, setup.decode, default)
        return super().prepare(setup.replace(data=data), size, seed, known)

    @classmethod
    def added_tokens(cls, setup: Setup) -> list[str]:
        return [] if setup.model.pretrained else new_tokens(setup.data)

    @classmethod
    def learn(cls, corpora: Sequence[Corpus], facts: dict[str, Any]) -> dict[str, Any]:
        configs, sizes = [x.config for x in corpora], [x.examples for x in corpora]
        shares = draws.shares([config.weight for config in configs], sizes)
        pairs = [
            pair
            for corpus, share in zip(corpora, shares, strict=True)
            for pair in _sample_pairs(corpus, max(round(share * SAMPLE_PAIRS), 1))
        ]
        known = Languages(corpora[0].tokenizer, facts)
        learned = cls.sentence_facts(pairs) | known.after_training(configs)
        if configs[0].copying:
            learned["source_case"] = casing.usual_case([source for source, _ in pairs])
        return learned

    @classmethod
    def encoder_for(cls, tokenizer: Tokenizer, rules_version: int) -> type[RecordEncoder]:
        return copying.ProtectingEncoder if copying.has_placeholders(tokenizer) else RecordEncoder

    @classmethod
    def sentence_facts(cls, pairs: Sequence[Record]) -> dict[str, Any]:
        """Whether these are pairs of sentences, and which language's rules split the sources."""
        sides = [[pair[side] for pair in pairs] for side in range(2)]
        rules = list(map(sentences.best_language, sides))
        by_sentence = all(map(sentences.are_sentences, sides, rules))
        return {"by_sentence": by_sentence, "sentence_rules": rules[0]}

    @classmethod
    def upgrade(
        cls, setup: Setup, validation: Callable[[tuple[str, ...]], Iterable[Record]]
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """Without validation pairs, a run is taken for a translator of sentences, as most are."""
        facts = cls.sentence_facts(list(itertools.islice(validation(cls.fields), SAMPLE_PAIRS)))
        was_default = setup.data.bleu_tokenizer == "13a"
        return facts, {"data.bleu_tokenizer": None} if was_default else {}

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
        return self.with_r_drop(self.kind.work(self.setup.model, self.vocabulary, source, target))

    @property
    def batching(self) -> Batching:
        def pairs(store: Store, selection: Selection) -> Pairs:
            openings = self.openings(self.direction(self.setup.decode), self.setup.data)
            return Pairs(store, self.tokenizer, self.context, selection, openings)

        is_synthetic = self.setup.data.train == "synthetic"
        return WholeExamples(
            self.setup,
            pairs,
            truncation="cut to it for the loss",
            arrays=("source", "source_segments", "inputs", "targets", "segments"),
            truncate_in_training=is_synthetic or not self.reads_whole_source,
            unusable=self._with_unknown_characters,
            directions=self._training_directions,
            made_up=self._made_up_pairs,
        )

    def _made_up_pairs(self, corpus: Corpus, seed: int) -> Store | None:
        if not corpus.config.copying or corpus.config.train == "synthetic":
            return None
        real = _sample_pairs(corpus, copying.MOST_PAIRS)
        count = min(POOL_PASSES * corpus.config.copying * corpus.examples, copying.MOST_PAIRS)
        pairs = copying.made_up_pairs(real, self.tokenizer, int(count), seed)
        return MemoryStore(pairs, self.tokenizer) if pairs else None

    def _training_directions(self, corpus: ResolvedCorpus) -> dict[str, MakeExamples]:
        if corpus.both_directions and self.tokenizer.for_targets() is not self.tokenizer:
            raise UserError(
                "This model splits its sources and its targets into different pieces, so it "
                "cannot learn the reverse direction. Leave data.both_directions out."
            )

        def pairs(direction: Direction, store: Store, selection: Selection) -> Pairs:
            if not corpus.languages:  # One that is only scored, in the default languages.
                direction = self.direction(self.setup.decode)
            elif direction.source is None:
                direction = direction._replace(source=self.setup.decode.source_language)
            openings = self.openings(direction, corpus, corpus.back_translated == "tagged")
            reverse = direction.is_reversed
            return Pairs(store, self.tokenizer, self.context, selection, openings, reverse)

        return {
            corpus.name + " in reverse" * direction.is_reversed: functools.partial(pairs, direction)
            for direction in directions_of(corpus)
        }

    def _with_unknown_characters(self, corpus: Corpus) -> RecordMask:
        """The pairs with characters that the tokenizer lacks. Too many of them are an error."""
        store, unknown = corpus.train, self.tokenizer.unknown
        first_side, none = 0 if self.reads_whole_source else 1, np.zeros(len(store.lengths), bool)
        if unknown is None or holdout.version_of(self.facts) == 1:
            return none
        garbled: Any = np.any(unknown_characters.texts_with(store, unknown)[:, first_side:], axis=1)
        if not garbled.any():
            return none
        texts = (text for record in corpus.records() for text in record[first_side:])
        if not (characters := unknown_characters.name_some(self.tokenizer, texts)):
            return none  # The text has the unknown token itself, such as a literal <unk>.
        reason = f"have characters that the tokenizer cannot spell, such as {characters}"
        advice = "Start from a model whose vocabulary has them, or train one from scratch"
        check_skipped(garbled, self.setup.data.max_skipped, reason, advice)
        return garbled

    # Languages

    @functools.cached_property
    def languages(self) -> Languages:
        return Languages(self.tokenizer, self.facts)

    def direction(self, decode: DecodeConfig) -> Direction:
        """The languages of a call: its own, or else those of the data, or else the model's."""
        data = self.setup.data
        target = decode.language or data.target_language or self.languages.default_target(decode)
        if target == data.target_language and not self.languages.names:
            target = None  # It only describes the data, and asks nothing of the model.
        return Direction(decode.source_language or data.source_language, target)

    def openings(
        self, direction: Direction, data: DataConfig, back_translated: bool = False
    ) -> Openings:
        """The ids before each source and each target: special tokens, and `data.prefix`."""
        special = self.languages.openings(direction, back_translated)
        source = special.source + self.tokenizer.encode(data.prefix.strip())
        if len(source) >= max(self.context - 1, 1):
            raise UserError(f"data.prefix fills model.context={self.context}. Shorten it.")
        return Openings(source, special.target)

    # Predicting

    def default_limit(self, source_length: int) -> int:
        """The most new tokens, if the settings give no limit."""
        return max(3 * source_length + 10, 64)

    def decode_settings(self, decode: DecodeConfig) -> DecodeConfig:
        """The decoding settings with this model's end, banned and first tokens filled in."""
        if (code := self.languages.codes.get(self.direction(decode).target or "")) is not None:
            decode = decode.replace(forced_first_token=code)
        fine_tuned = bool(self.setup.model.pretrained)
        return generation.with_special_tokens(decode, self.tokenizer, fine_tuned)

    def splitter_for(self, decode: DecodeConfig, openings: Openings) -> Splitter:
        by_sentence = decode.by_sentence
        if by_sentence is None:
            by_sentence = self.facts.get("by_sentence", False)
        max_length = max(self.context - len(openings.source) - 1, 1)
        rules = self.facts.get("sentence_rules", "en")
        glossary = Glossary.open(decode.glossary) if decode.glossary else None
        protects = (
            copying.has_placeholders(self.tokenizer) if decode.protect is None else decode.protect
        )
        return self.splitter(
            self.tokenizer,
            self.context,
            max_length,
            by_sentence,
            rules,
            protects or glossary is not None,
            glossary,
            self.facts.get("source_case"),
        )

    def translator(self, model: Seq2Seq, mesh: Mesh, decode: DecodeConfig) -> Translator:
        openings = self.openings(self.direction(decode), self.setup.data)
        return Translator(
            model,
            mesh,
            self.tokenizer,
            self.context,
            self.decode_settings(decode),
            openings,
            self.splitter_for(decode, openings),
            self.default_limit,
        )

    def predict(
        self,
        model: Seq2Seq,
        mesh: Mesh,
        inputs: Mapping[int, Any],
        decode: DecodeConfig,
        on_text: generation.OnText | None = None,
    ) -> list[Result]:
        return self.translator(model, mesh, decode).translate(inputs, on_text)

    def score(
        self, model: Seq2Seq, mesh: Mesh, inputs: Mapping[int, Any], decode: DecodeConfig
    ) -> list[Result]:
        return self.translator(model, mesh, decode).score(inputs)

    def stream(
        self,
        model: Seq2Seq,
        mesh: Mesh,
        given: Any,
        decode: DecodeConfig,
        write: Callable[[str], Any],
    ) -> None:
        translate = self.translator(model, mesh, decode).translate
        generation.stream_text(functools.partial(translate, {0: given}), write)

    def attention(self, model: Seq2Seq, mesh: Mesh, given: Any, decode: DecodeConfig) -> list[View]:
        return self.translator(model, mesh, decode).attention(*texts_of({0: given}))

    def for_export(self) -> tuple[str, Tokenizer, DecodeConfig]:
        decode = self.decode_settings(self.setup.decode)
        if not (decode.max_new_tokens or decode.max_length):  # transformers would stop after 20.
            decode = decode.replace(
                max_new_tokens=min(self.default_limit(self.context), self.context)
            )
        return self.name, self.languages.exported_tokenizer(self.direction(decode)), decode

    # Scoring

    def assess(
        self, model: Seq2Seq, mesh: Mesh, examples: Sequence[Record], loss: float
    ) -> tuple[Scores, Samples]:
        """An example is a source and its references."""
        texts, decode = [example[0] for example in examples], self.setup.decode
        outputs = [x["text"] for x in self.predict(model, mesh, dict(enumerate(texts)), decode)]
        references = itertools.zip_longest(*(example[1:] for example in examples))
        scores = super().assess(model, mesh, examples, loss)[0]
        scores |= self.compare(outputs, *map(list, references))
        if len(self.languages.names) > 1:
            scores["language"] = self.direction(decode).target
        return scores, [
            {"source": source, "output": output, "reference": first}
            | {f"reference {number}": text for number, text in enumerate(others, 2)}
            for (source, first, *others), output in zip(examples, outputs, strict=True)
        ]

    def compare(self, outputs: list[str], first: list[str], *others: list[Any]) -> Scores:
        """Corpus BLEU and chrF. A list of further references has None where an example has none."""
        bleu, chrf = translation_analysis.scorers(first, self.setup.data.bleu_tokenizer)
        return {
            "bleu": bleu.corpus_score(outputs, [first, *others]).score,
            "chrf": chrf.corpus_score(outputs, [first, *others]).score,
            "signature": str(bleu.get_signature()),
        }

    def analyse(self, outputs: Samples) -> dict[str, Samples]:
        return translation_analysis.analyse(outputs, self.setup.data.bleu_tokenizer)

    @classmethod
    def compare_outputs(cls, setup: Setup, runs: Mapping[str, Samples]) -> dict[str, Samples]:
        return translation_analysis.paired_bootstrap(runs, setup.data.bleu_tokenizer)


def _sample_pairs(corpus: Corpus, count: int) -> list[Record]:
    """Evenly spread training pairs, decoded from their tokens."""
    store = corpus.train
    sampled = np.unique(np.linspace(0, corpus.examples - 1, count).astype(int))
    lengths = store.lengths[sampled]
    ids = np.split(store.read(store.starts[sampled], lengths.sum(axis=1)), np.cumsum(lengths))
    texts = [corpus.tokenizer.decode(text_ids.tolist()) for text_ids in ids[:-1]]
    return list(zip(texts[::2], texts[1::2], strict=True))
