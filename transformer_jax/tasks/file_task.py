"""The base of the tasks whose examples are files. Each is read when a batch needs it."""

import abc
import glob
import os
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, ClassVar, Self

import jax
import numpy as np
from jaxtyping import Array

from transformer_jax.data.config import DataConfig
from transformer_jax.data.formats import media
from transformer_jax.data.io.files import digest
from transformer_jax.data.pipeline.batches import Batches, BatchSize, RowBatches
from transformer_jax.data.pipeline.examples import Arrays
from transformer_jax.data.pipeline.holdout import read_splits
from transformer_jax.tasks.base import Batch, Model, Setup, Task, TaskAssets, TrainingData

Rng = np.random.Generator | None
"""The randomness that augments a training example. It is None in scoring."""


class FileTask(Task[Model]):
    """Its examples are named tuples with a `file` and a `digest` of that file's content."""

    takes_files = True
    suffixes: ClassVar[tuple[str, ...]]

    @classmethod
    def prepare(
        cls, setup: Setup, size: BatchSize, seed: int, known: TaskAssets | None
    ) -> tuple[Self, TrainingData]:
        known = known or cls.from_scratch()
        all_examples, train, valid = read_splits(
            cls.read, lambda example: example.digest, setup.data
        )
        task = cls(setup, known._replace(facts=known.facts | cls.learn(all_examples, known.facts)))
        digests = {
            key: digest([example._replace(file="") for example in examples])
            for key, examples in (("data.train", all_examples), ("data.valid", valid))
        }
        return task, TrainingData(task.batches(train, size, seed), valid, digests)

    @classmethod
    def sketch(cls, setup: Setup, size: BatchSize) -> tuple[Self, Batch]:
        task = cls(setup, TaskAssets(None, {}))
        return task, shapes_of(task.largest_row(), size.rows(task.row_tokens))

    @classmethod
    @abc.abstractmethod
    def from_scratch(cls) -> TaskAssets:
        """The tokenizer and facts to begin with when there is no starting model."""

    @classmethod
    @abc.abstractmethod
    def read(cls, spec: str, config: DataConfig) -> Sequence[Any]: ...

    @classmethod
    def learn(cls, examples: Sequence[Any], facts: dict[str, Any]) -> dict[str, Any]:
        """The facts that differ from the starting model's."""
        return {}

    @property
    @abc.abstractmethod
    def row_tokens(self) -> int:
        """How many tokens one row counts as in `train.batch_tokens`."""

    @abc.abstractmethod
    def largest_row(self) -> Arrays:
        """A row of the largest shapes, for planning."""

    @abc.abstractmethod
    def rooms(self, examples: Sequence[Any], training: bool) -> Sequence[Hashable]:
        """Checks the examples, and returns the padded size of each, in any form that `row` takes.

        Examples of one size share batches. Each distinct size is compiled, so there should be few.
        """

    @abc.abstractmethod
    def row(self, example: Any, padded_size: Any, rng: Rng) -> Arrays:
        """Reads an example into the arrays of one row."""

    def batches(self, examples: Sequence[Any], size: BatchSize, seed: int | None = None) -> Batches:
        sizes, groups = self.rooms(examples, training=seed is not None), defaultdict(list)
        for number, padded_size in enumerate(sizes):
            groups[padded_size].append(number)

        def row(number: int, epoch: int) -> Arrays:
            rng = None if seed is None else np.random.default_rng([seed, epoch, number])
            return self.row(examples[number], sizes[number], rng)

        return RowBatches(list(groups.values()), row, size.rows(self.row_tokens), seed or 0)

    def tokens(self, batch: Batch) -> Array:
        return batch["weights"].sum().astype("int32") * self.work(batch).tokens  # type: ignore[no-any-return]

    def inputs_at(self, place: str) -> Iterable[str]:
        return media.find(place, self.suffixes)

    def is_one(self, inputs: Any) -> bool:
        """A folder, an archive or a glob stands for the files in it."""
        if not isinstance(inputs, str | os.PathLike):
            return not isinstance(inputs, list | tuple) and hasattr(inputs, "__array_interface__")
        path = os.fspath(inputs)
        is_glob = glob.has_magic(path) and not os.path.exists(path) and "://" not in path
        return not (os.path.isdir(path) or is_glob or path.lower().endswith(media.ARCHIVES))


def shapes_of(row: Arrays, rows: int) -> Batch:
    return {name: jax.ShapeDtypeStruct((rows, *x.shape), x.dtype) for name, x in row.items()}


def file_field(source: Any) -> dict[str, str]:
    """The entry of a result that names its input file, if the input was a file."""
    return {"file": os.fspath(source)} if isinstance(source, str | os.PathLike) else {}
