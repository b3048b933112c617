"""Summarisation: translation from a long text to a short one, scored by ROUGE."""

import logging
import statistics
from collections.abc import Sequence
from typing import Any, Self

import regex

from transformer_jax.data.config import DataConfig
from transformer_jax.data.formats.tables import Record
from transformer_jax.data.pipeline.batches import BatchSize
from transformer_jax.data.tokenizers import scripts
from transformer_jax.inference.config import DecodeConfig
from transformer_jax.tasks.base import Scores, Setup, TaskAssets, TrainingData
from transformer_jax.tasks.text.translation import Part, Translation
from transformer_jax.utils.extras import need

log = logging.getLogger(__name__)


class Summarisation(Translation):
    name = "summarisation"
    aliases = ("summarization",)
    reads_whole_source = False

    @classmethod
    def sentence_facts(cls, pairs: Sequence[Record]) -> dict[str, Any]:
        return {}

    @classmethod
    def prepare(
        cls, setup: Setup, size: BatchSize, seed: int, known: TaskAssets | None
    ) -> tuple[Self, TrainingData]:
        _scorer()  # Report a missing package now, rather than after training.
        return super().prepare(setup, size, seed, known)

    def read(self, spec: str, config: DataConfig) -> list[Record]:
        _scorer()
        return super().read(spec, config)

    def default_limit(self, source_length: int) -> int:
        return 128

    def parts_of(
        self, number: int, whole: Part, max_length: int, decode: DecodeConfig
    ) -> list[Part]:
        if len(whole.ids) > max_length:
            message = "Input %d has %d tokens, of which the model reads %d."
            log.warning(message, number + 1, len(whole.ids), max_length)
        return [Part(whole.text, whole.ids[:max_length])]

    def compare(self, outputs: list[str], references: list[str]) -> Scores:
        """The mean F-measures, from 0 to 100, with stemming."""
        scorer = _scorer()
        scores = [scorer.score(*pair) for pair in zip(references, outputs, strict=True)]
        means = {k: 100 * statistics.fmean(s[k].fmeasure for s in scores) for k in scores[0]}
        unit = "words" if scripts.bleu_tokenizer(references) == "13a" else "char"
        return means | {"signature": f"rouge|case:lc|stem:porter|tok:{unit}"}


def _scorer() -> Any:
    rouge_scorer = need("rouge_score.rouge_scorer", "summarisation")
    tokenizers = need("rouge_score.tokenizers", "summarisation")

    class AnyScript(tokenizers.DefaultTokenizer):  # type: ignore[name-defined]
        """The default tokenizer drops every letter outside ASCII, and would score Persian 0."""

        def tokenize(self, text: str) -> Sequence[str]:
            words, stemmed = (
                regex.findall(r"[\p{L}\p{M}\p{N}]+", scripts.spaced(text.lower())),
                super().tokenize,
            )
            return [
                part for word in words for part in (stemmed(word) if word.isascii() else [word])
            ]

    kinds = ["rouge1", "rouge2", "rougeL"]
    return rouge_scorer.RougeScorer(kinds, tokenizer=AnyScript(use_stemmer=True))
