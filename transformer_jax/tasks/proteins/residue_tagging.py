"""A one-letter label for each residue of a protein, such as its secondary structure."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.sharding import Mesh

from transformer_jax.data.config import DataConfig
from transformer_jax.data.formats import fasta, sources
from transformer_jax.data.io import files
from transformer_jax.data.pipeline.examples import Arrays
from transformer_jax.errors import UserError, printable
from transformer_jax.inference.config import DecodeConfig
from transformer_jax.models.encoder import TextEncoder
from transformer_jax.tasks.base import Result, Samples, Scores, sample_indices
from transformer_jax.tasks.inputs import texts_of
from transformer_jax.tasks.labels import choose_labels, class_scores
from transformer_jax.tasks.text.encoder_task import EncoderTask
from transformer_jax.tasks.text.token_windows import TokenWindows

log = logging.getLogger(__name__)

FIELDS = ("sequence", "labels", "mask")


class Chain(NamedTuple):
    sequence: str
    labels: str
    mask: str
    """1 for each residue that counts, and 0 for the others."""


class ResidueTagging(EncoderTask):
    name = "residue-tagging"
    head = "tags"
    higher_is_better = ("accuracy", "f1", "matthews")

    @classmethod
    def read(cls, spec: str, config: DataConfig) -> list[Chain]:
        """`SEQUENCES,LABELS[,MASK]` in FASTA, matched by name, or a table with those columns."""
        matches = files.find_all(spec)
        if not any(file.suffix in fasta.SUFFIXES for file in matches):
            if config.columns:
                has_mask = config.columns.count(",") > 1
            else:
                columns = sources.first_columns(spec, config, FIELDS[:2])
                has_mask = any("mask" in (column.title or "").lower() for column in columns)
            rows = sources.read_located(spec, config, FIELDS[: 2 + has_mask])
            return [_chain(row.where, *row.record) for row in rows]
        if len(matches) not in (2, 3):
            raise UserError(
                f"{matches[0].name} has no labels. Give FASTA files as SEQUENCES,LABELS[,MASK]."
            )
        others, chains = [dict(fasta.records(file, config.encoding)) for file in matches[1:]], []
        for name, letters in fasta.records(matches[0], config.encoding):
            where = f"{matches[0].name}, record {printable(name)}"
            chains.append(_chain(where, letters, *(other.get(name, "") for other in others)))
        sources.report_size(spec, len(chains), 0)
        return chains

    @classmethod
    def texts(cls, example: Chain) -> Sequence[str]:
        return [example.sequence]

    @classmethod
    def fit_to_train(
        cls, train: Sequence[Chain], valid: Sequence[Chain], data: DataConfig
    ) -> list[Chain]:
        """Collections of proteins overlap, so sequences that will be scored are taken out."""
        scored = {
            chain.sequence for chain in (*valid, *(cls.read(data.test, data) if data.test else ()))
        }
        if not (kept := [chain for chain in train if chain.sequence not in scored]):
            raise UserError("Every sequence of data.train is also scored. Give others to train on.")
        if len(kept) < len(train):
            log.warning(
                "Left out %d training sequence(s) that are also scored.", len(train) - len(kept)
            )
        return kept

    @classmethod
    def learn(cls, examples: Sequence[Chain], facts: dict[str, Any]) -> dict[str, Any]:
        return {"tags": choose_labels(_counted(examples), facts.get("tags", []))}

    def _ids(self, sequences: Sequence[str]) -> list[list[int]]:
        ids = self.tokenizer.encode_batch(sequences)
        if list(map(len, ids)) != list(map(len, sequences)):
            raise UserError(
                "This model's tokens are not single residues. Start from a model of proteins, such "
                "as model.pretrained=facebook/esm2_t6_8M_UR50D, or set data.units=characters."
            )
        return ids

    def encode(self, examples: Sequence[Chain]) -> Iterator[Arrays]:
        numbers = self.label_ids(_counted(examples))
        for chain, ids in zip(examples, self._ids([e.sequence for e in examples]), strict=True):
            targets = np.array([numbers.get(label, 0) for label in chain.labels])
            yield from TokenWindows(self).examples(
                ids, targets, np.array(list(chain.mask), np.float32)
            )

    def predict(
        self, model: TextEncoder, mesh: Mesh, inputs: Mapping[int, Any], decode: DecodeConfig
    ) -> list[Result]:
        texts = zip(inputs, texts_of(inputs), strict=True)
        ids = self._ids([fasta.residues(text, f"Input {number + 1}") for number, text in texts])
        return [
            {
                "text": "".join(self.labels[n] for n in probabilities.argmax(axis=1)),
                "scores": probabilities.max(axis=1).round(3).tolist(),
            }
            for probabilities in TokenWindows(self).probabilities(model, mesh, ids)
        ]

    def assess(
        self, model: TextEncoder, mesh: Mesh, examples: Sequence[Chain], loss: float
    ) -> tuple[Scores, Samples]:
        predicted = [
            probabilities.argmax(axis=1)
            for probabilities in TokenWindows(self).probabilities(
                model, mesh, self._ids([e.sequence for e in examples])
            )
        ]
        counts = np.array(list("".join(chain.mask for chain in examples))) == "1"
        numbers = self.label_ids(labels := _counted(examples))
        truth = np.array([numbers[label] for label in labels])
        scores = class_scores(truth, np.concatenate(predicted)[counts], len(self.labels))
        return {"residues": len(truth), **scores}, [
            {
                "output": "".join(self.labels[n] for n in predicted[i][:50]),
                "reference": examples[i].labels[:50],
            }
            for i in sample_indices(len(predicted))
        ]


def _chain(where: str, letters: str, labels: str, mask: str | None = None) -> Chain:
    sequence, labels = fasta.residues(letters, where), "".join(labels.split())
    mask = "1" * len(sequence) if mask is None else "".join(mask.replace(".0", "").split())
    if not len(sequence) == len(labels) == len(mask) or mask.strip("01"):
        raise UserError(
            f"{where}: {len(sequence)} residues have {len(labels)} labels and a mask of "
            f"{len(mask)}. Each needs a label of one letter, and in a mask, 0 or 1."
        )
    return Chain(sequence, labels, mask)


def _counted(chains: Sequence[Chain]) -> list[str]:
    """The labels of all residues that count."""
    return [label for c in chains for label, on in zip(c.labels, c.mask, strict=True) if on == "1"]
