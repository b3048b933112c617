"""Summarisation: translation from a long text to a short one, scored by ROUGE."""

import logging
import statistics
from collections.abc import Sequence
from typing import Any, Self

import regex

from transformer_jax.data.batches import BatchSize
from transformer_jax.data.config import DataConfig
from transformer_jax.data.tables import Record
from transformer_jax.extras import need
from transformer_jax.tasks.base import Known, Scores, Setup, TrainingData
from transformer_jax.tasks.translation import Translation

log = logging.getLogger(__name__)


class Summarisation(Translation):
    name = "summarisation"
    aliases = ("summarization",)
    trains_on_cut_pairs = True

    @classmethod
    def prepare(
        cls, setup: Setup, size: BatchSize, seed: int, known: Known | None
    ) -> tuple[Self, TrainingData]:
        _scorer()  # Its absence should show now, and not after training.
        return super().prepare(setup, size, seed, known)

    def read(self, spec: str, config: DataConfig) -> list[Record]:
        _scorer()
        return super().read(spec, config)

    def usual_limit(self, source: int) -> int:
        return 128

    def fit(self, number: int, text: str, ids: list[int], room: int) -> list[list[int]]:
        log.warning(
            "Input %d has %d tokens, of which the model reads %d.", number + 1, len(ids), room
        )
        return [ids[:room]]

    def compare(self, outputs: list[str], references: list[str]) -> Scores:
        """The mean F-measures, from 0 to 100, with stemming."""
        scorer = _scorer()
        scores = [scorer.score(*pair) for pair in zip(references, outputs, strict=True)]
        return {
            kind: 100 * statistics.fmean(s[kind].fmeasure for s in scores) for kind in scores[0]
        }


def _scorer() -> Any:
    rouge_scorer = need("rouge_score.rouge_scorer", "summarisation")
    tokenizers = need("rouge_score.tokenizers", "summarisation")

    class AnyScript(tokenizers.DefaultTokenizer):  # type: ignore[name-defined]
        """The library's own drops every letter outside ASCII, and would score Persian 0."""

        def tokenize(self, text: str) -> Sequence[str]:
            words, stemmed = (
                regex.findall(r"\p{Han}|[\p{L}\p{M}\p{N}]+", text.lower()),
                super().tokenize,
            )
            return [
                part for word in words for part in (stemmed(word) if word.isascii() else [word])
            ]

    kinds = ["rouge1", "rouge2", "rougeL"]
    return rouge_scorer.RougeScorer(kinds, tokenizer=AnyScript(use_stemmer=True))
