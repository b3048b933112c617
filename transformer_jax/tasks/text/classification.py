"""One label or several for a text or a pair of texts, or as in STS-B, one number."""

import itertools
import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh
from jaxtyping import Array

from transformer_jax.data.config import DataConfig
from transformer_jax.data.formats import columns, contents, labels, sources
from transformer_jax.data.formats.column_names import match_names
from transformer_jax.data.formats.contents import Content
from transformer_jax.data.formats.numbers import number
from transformer_jax.data.formats.records import record_maker
from transformer_jax.data.formats.tables import Record
from transformer_jax.data.pipeline.examples import Arrays
from transformer_jax.data.tokenizers.tokenizer import Tokenizer
from transformer_jax.errors import UserError, printable
from transformer_jax.inference.config import DecodeConfig
from transformer_jax.layers.dropout import Key
from transformer_jax.models.encoder import TextEncoder
from transformer_jax.tasks.base import Batch, Loss, Result, Samples, Scores, sample_indices
from transformer_jax.tasks.labels import choose_labels, class_scores, multi_label_scores, softmax
from transformer_jax.tasks.loss import cross_entropy
from transformer_jax.tasks.text.encoder_task import EncoderTask

log = logging.getLogger(__name__)

FIELDS = {2: columns.LABELLED, 3: columns.LABELLED_PAIRS}


class Classification(EncoderTask):
    name = "classification"
    aliases = ("text-classification", "sentiment-analysis", "sentiment")
    head = "classes"
    other_bodies = ("decoder", "encoder-decoder")
    per_example = ("targets", "weights")
    plot = "bars"

    @classmethod
    def read(cls, spec: str, config: DataConfig) -> list[Record]:
        fields = _fields_of(spec, config)
        rows, make = sources.read_located(spec, config, fields), record_maker(fields)
        cells = labels.read_label_lists(rows) or labels.read_labels(rows)
        return [make((*row.record[:-1], cell)) for row, cell in zip(rows, cells, strict=True)]

    @classmethod
    def texts(cls, example: Record) -> Sequence[str]:
        return example[:-1]

    @classmethod
    def example_lengths(cls, examples: Sequence[Record], tokenizer: Tokenizer) -> list[int]:
        ids = iter(tokenizer.encode_batch(text for row in examples for text in cls.texts(row)))
        return [len(tokenizer.frame(*(next(ids) for _ in cls.texts(row)))[0]) for row in examples]

    @classmethod
    def learn(cls, examples: Sequence[Record], facts: dict[str, Any]) -> dict[str, Any]:
        names, pretrained = {example[-1] for example in examples}, facts.get("classes", [])
        learned = {"pairs": len(examples[0]) == 3}
        if any(labels.json_list(name) is not None for name in names):
            label_sets = {frozenset(labels.split_labels(name)) for name in names}
            if len(label_sets) < 2:
                raise UserError(
                    f"All {len(examples)} examples have the labels {min(names)[:40]!r}. List the "
                    "names or numbers of the labels that apply to each."
                )
            classes = choose_labels(frozenset.union(*label_sets), pretrained)
            learned["multi_label"] = True
            log.info("A text may have any number of the %d labels.", len(classes))
        elif labels.are_scores(names):
            classes = pretrained if len(pretrained) == 1 else ["score"]
        elif len(names) < 2 or len(names) > max(20, len(examples) // 2):
            raise UserError(
                f"The {len(examples)} examples have {len(names)} different label(s), such as "
                f"{min(names)[:40]!r}. Name the text and then the label with data.columns."
            )
        else:
            classes = choose_labels(names, pretrained)
        return {"classes": classes} | learned

    @property
    def is_multi_label(self) -> bool:
        return bool(self.facts.get("multi_label"))

    def as_row(self, example: Record) -> dict[str, Any]:
        return dict(zip(FIELDS[len(example)], example, strict=True))

    def targets(self, examples: Sequence[Record]) -> np.ndarray:
        names = [example[-1] for example in examples]
        if self.is_multi_label:
            known = set(self.labels)
            lists = [[name] if name in known else labels.split_labels(name) for name in names]
            numbers = self.label_ids(name for own in lists for name in own)
            applies = np.zeros((len(lists), len(self.labels)), bool)
            for row, own in zip(applies, lists, strict=True):
                row[[numbers[name] for name in own]] = True
            return applies
        if len(self.labels) > 1:
            numbers = self.label_ids(names)
            return np.array([numbers[name] for name in names])
        if wrong := [name for name in names if not math.isfinite(number(name))]:
            raise UserError(f"This model predicts a number, and the data has {wrong[0]!r} for one.")
        return np.array(list(map(number, names)), np.float32)

    def encode(self, examples: Sequence[Record]) -> Iterator[Arrays]:
        rows = self.framed(dict(enumerate(map(self.texts, examples))))
        for row, target in zip(rows, self.targets(examples), strict=True):
            yield {"inputs": row["ids"], "types": row["types"], "targets": target, "weights": 1.0}

    def loss(
        self,
        model: TextEncoder,
        batch: Batch,
        dropout_key: Key = None,
        label_smoothing: float = 0.0,
    ) -> Loss:
        """The cross-entropy, or for a number, the squared error.

        Where a text may have several labels, it is the mean of each label's binary cross-entropy.
        """
        logits = self.example_logits(model, batch, dropout_key)
        if self.is_multi_label:
            return _binary_loss(logits, batch["targets"], batch["weights"], label_smoothing)
        if len(self.labels) != 1:
            return cross_entropy(logits, batch["targets"], batch["weights"], label_smoothing)
        errors = logits[..., 0] - batch["targets"]
        total = jnp.sum(batch["weights"] * errors**2)
        return Loss(total, total, jnp.sum(batch["weights"]))

    def predict(
        self, model: TextEncoder, mesh: Mesh, inputs: Mapping[int, Any], decode: DecodeConfig
    ) -> list[Result]:
        logits = self.predict_logits(
            model, mesh, {n: self._parts(n, value) for n, value in inputs.items()}
        )
        if self.is_multi_label:
            return [self._several(row, decode.threshold) for row in logits]
        if len(self.labels) == 1:
            return [{"score": float(row[0])} for row in logits]
        probabilities = map(softmax, logits)
        return [
            {"label": self.labels[row.argmax()], "score": float(row.max())} for row in probabilities
        ]

    def _several(self, logits: np.ndarray, threshold: float) -> Result:
        """The labels that apply, the likeliest first, and each label's probability."""
        chances = _sigmoid(logits)
        scores = {self.labels[i]: float(chances[i]) for i in np.argsort(-logits, kind="stable")}
        label, score = next(iter(scores.items()))
        chosen = [name for name, chance in scores.items() if chance >= threshold]
        return {"labels": chosen, "scores": scores, "label": label, "score": score}

    def _parts(self, number: int, value: Any) -> Sequence[str]:
        """A tab separates the texts of a pair, unless the model is known to take single texts."""
        pairs = self.facts.get("pairs")
        parts = (
            value.split("\t", 1 if pairs is not False else 0) if isinstance(value, str) else value
        )
        counts = {True: (2,), False: (1,), None: (1, 2)}[pairs]
        if not (isinstance(parts, list | tuple) and len(parts) in counts):
            expected = "two texts, with a tab between them" if pairs else "one text"
            raise UserError(f"Input {number + 1} must be {expected}.")
        return list(map(str, parts))

    @property
    def higher_is_better(self) -> tuple[str, ...]:  # type: ignore[override]
        if self.is_multi_label:
            return "accuracy", "f1", "micro_f1"
        return ("pearson",) if len(self.labels) == 1 else ("accuracy", "f1", "matthews")

    def assess(
        self, model: TextEncoder, mesh: Mesh, examples: Sequence[Record], loss: float
    ) -> tuple[Scores, Samples]:
        logits = np.array(
            self.predict_logits(model, mesh, dict(enumerate(map(self.texts, examples))))
        )
        if self.is_multi_label:
            chosen = _sigmoid(logits) >= self.setup.decode.threshold
            scores = multi_label_scores(self.targets(examples), chosen)
            outputs = [", ".join(itertools.compress(self.labels, row)) for row in chosen]
        elif len(self.labels) == 1:
            scores = {"pearson": _correlation(logits[:, 0], self.targets(examples))}
            outputs = [f"{value:.2f}" for value in logits[:, 0]]
        else:
            scores = class_scores(self.targets(examples), logits.argmax(axis=1), len(self.labels))
            outputs = [self.labels[best] for best in logits.argmax(axis=1)]
        return scores, [
            self.as_row(examples[i]) | {"output": outputs[i]} for i in sample_indices(len(outputs))
        ]

    def is_one(self, inputs: Any) -> bool:
        is_pair = isinstance(inputs, tuple) and [type(part) for part in inputs] == [str, str]
        return isinstance(inputs, str) or (is_pair and self.facts.get("pairs") is not False)

    def brief(self, result: Result) -> Result:
        return result

    def show(self, given: Any, result: Result) -> str:
        if "labels" in result:
            return "\t".join(map(printable, result["labels"]))
        return f"{printable(result.get('label', ''))}\t{result['score']:.4f}".lstrip("\t")


def _fields_of(spec: str, config: DataConfig) -> columns.Fields:
    """Whether the data has one text before each label, or two."""
    if config.columns:
        if (count := config.columns.count(",") + 1) not in FIELDS:
            raise UserError(
                f"data.columns names {count} column(s). Name the text, or two texts, and then "
                "the label."
            )
        return FIELDS[count]
    table_columns = sources.first_columns(spec, config, *FIELDS.values())
    header = [column.title or "" for column in table_columns]
    if columns.has_names(header, FIELDS[3]):
        return FIELDS[3]
    if match_names(header, FIELDS[2])[0] is not None:
        return FIELDS[2]
    texts = [c for c in table_columns[:-1] if c.content is Content.TEXT and not c.is_metadata]
    return FIELDS[
        3 if len(texts) == 2 and not contents.holds_prose(table_columns[-1].values) else 2
    ]


def _binary_loss(logits: Array, targets: Array, weights: Array, label_smoothing: float) -> Loss:
    def summed(wanted: Array) -> Array:
        return jnp.sum(weights * optax.sigmoid_binary_cross_entropy(logits, wanted).mean(axis=-1))

    exact = targets.astype(jnp.float32)
    smoothed = exact * (1 - label_smoothing) + label_smoothing / 2
    return Loss(summed(smoothed), summed(exact), jnp.sum(weights))


def _sigmoid(logits: np.ndarray) -> np.ndarray:
    return np.asarray(np.exp(-np.logaddexp(0, -logits)))


def _correlation(a: np.ndarray, b: np.ndarray) -> float:
    return float(np.corrcoef(a, b)[0, 1]) if a.std() and b.std() else 0.0
