"""What reports say of a translator's outputs: the worst, the scores by length, and significance.

An output is a row with a `source`, an `output` and a `reference`. Any further references have keys
such as `reference 2`.
"""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

from transformer_jax.data.tokenizers import scripts
from transformer_jax.tasks.base import Samples

WORST_SHOWN = 10
LENGTH_GROUPS = 4


def analyse(outputs: Samples, bleu_tokenizer: str | None) -> dict[str, Samples]:
    """Tables for a run's report, by title."""
    metrics = _metrics(outputs, bleu_tokenizer)
    return {
        "Scores by the length of the source": _by_length(outputs, metrics),
        "The worst outputs": _worst(outputs, metrics["chrF"]),
    }


def paired_bootstrap(runs: Mapping[str, Samples], bleu_tokenizer: str | None) -> dict[str, Samples]:
    """sacreBLEU's test of each run against the first that has the same sources and references."""
    groups: dict[Any, dict[str, Samples]] = {}
    for name, outputs in runs.items():
        examples = tuple((row["source"], *_references_of(row)) for row in outputs)
        groups.setdefault(examples, {})[name] = outputs
    return {
        f"Paired bootstrap against {next(iter(group))}": _tested(group, bleu_tokenizer)
        for group in groups.values()
        if len(group) > 1
    }


def _references_of(row: Mapping[str, str]) -> list[str]:
    return [text for key, text in row.items() if key.startswith("reference")]


def _reference_streams(outputs: Samples) -> list[Any]:
    """sacreBLEU's layout: a list for each reference, with None where an example has fewer."""
    return list(map(list, itertools.zip_longest(*map(_references_of, outputs))))


def scorers(references: list[str], bleu_tokenizer: str | None) -> tuple[Any, Any]:
    """sacreBLEU's BLEU, by default with the tokenizer for the references' script, and its chrF."""
    from sacrebleu.metrics import BLEU, CHRF

    return BLEU(tokenize=bleu_tokenizer or scripts.bleu_tokenizer(references), force=True), CHRF()


def _metrics(outputs: Samples, bleu_tokenizer: str | None) -> dict[str, Any]:
    bleu, chrf = scorers([row["reference"] for row in outputs], bleu_tokenizer)
    return {"BLEU": bleu, "chrF": chrf}


def _by_length(outputs: Samples, metrics: Mapping[str, Any]) -> Samples:
    """The groups are about equally large. In a script without spaces, a character is a word."""
    lengths = np.array([len(scripts.spaced(row["source"]).split()) for row in outputs])
    edges = np.quantile(lengths, np.arange(1, LENGTH_GROUPS) / LENGTH_GROUPS)
    groups, table = np.searchsorted(edges, lengths), []
    for group in np.unique(groups):
        rows, words = list(itertools.compress(outputs, groups == group)), lengths[groups == group]
        texts, references = [row["output"] for row in rows], _reference_streams(rows)
        scores = {name: x.corpus_score(texts, references).score for name, x in metrics.items()}
        table.append(
            {"words": f"{words.min()} to {words.max()}", "examples": f"{len(rows):,}"}
            | {name: f"{score:.1f}" for name, score in scores.items()}
        )
    return table


def _worst(outputs: Samples, chrf: Any) -> Samples:
    scores = [chrf.sentence_score(row["output"], _references_of(row)).score for row in outputs]
    worst = np.argsort(scores, kind="stable")[:WORST_SHOWN]
    return [{"chrF": f"{scores[i]:.1f}", **outputs[i]} for i in worst]


def _tested(runs: Mapping[str, Samples], bleu_tokenizer: str | None) -> Samples:
    from sacrebleu.significance import PairedTest

    baseline = next(iter(runs.values()))
    metrics = _metrics(baseline, bleu_tokenizer)
    systems: Any = [(name, [row["output"] for row in rows]) for name, rows in runs.items()]
    results: Any = PairedTest(systems, metrics, _reference_streams(baseline), test_type="bs")()[1]
    table = [{"run": name} for name in results.pop("System")]
    for name, column in zip(metrics, results.values(), strict=True):
        for row, (_, texts), result in zip(table, systems, column, strict=True):
            # For equal outputs, sacreBLEU counts no resample as more extreme, and gives p near 0.
            p_value = 1.0 if texts == systems[0][1] else result.p_value
            row[f"{name}, with its 95% interval"] = f"{result.score:.2f} ± {result.ci:.2f}"
            row[f"p of {name}"] = "" if result.p_value is None else f"{p_value:.3f}"
    return table
