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
from transformer_jax.tasks.base import Scores, Setup, TaskAssets, TrainingData
from transformer_jax.tasks.text.translation import Translation
from transformer_jax.tasks.text.translation_parts import Document, Splitter
from transformer_jax.utils.extras import need

log = logging.getLogger(__name__)


class Truncator(Splitter):
    """A text is summarised whole, so one that is too long loses its end."""

    def shortened(self, number: int, text: str, document: Document) -> Document:
        for part in document.parts:
            if len(part.ids) > self.max_length:
                message = "Input %d has %d tokens, of which the model reads %d."
                log.warning(message, number + 1, len(part.ids), self.max_length)
                part.ids = part.ids[: self.max_length]
        return document


class Summarisation(Translation):
    name = "summarisation"
    aliases = ("summarization",)
    reads_whole_source = False
    higher_is_better = ("rouge1", "rouge2", "rougeL")
    splitter = Truncator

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

    def compare(self, outputs: list[str], first: list[str], *others: list[Any]) -> Scores:
        """The mean F-measures, from 0 to 100, with stemming. The best reference counts."""
        scorer = _scorer()
        scores = [
            scorer.score_multi(list(filter(None, references)), output)
            for output, *references in zip(outputs, first, *others, strict=True)
        ]
        means = {k: 100 * statistics.fmean(s[k].fmeasure for s in scores) for k in scores[0]}
        unit = "words" if scripts.bleu_tokenizer(first) == "13a" else "char"
        count = f"nrefs:{1 + len(others)}|" if others else ""
        return means | {"signature": f"rouge|{count}case:lc|stem:porter|tok:{unit}"}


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
