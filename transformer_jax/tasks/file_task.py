"""What the tasks share whose examples are files, each read into one row when it is needed."""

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
from transformer_jax.tasks.base import Batch, Setup, Task, TaskAssets, TrainingData

Chance = np.random.Generator | None
"""For augmenting an example that is trained on."""


class FileTask(Task):
    """Its examples are named tuples with a `file` and a `digest` of that file's content."""

    takes_files = True
    suffixes: ClassVar[tuple[str, ...]]

    @classmethod
    def prepare(
        cls, setup: Setup, size: BatchSize, seed: int, known: TaskAssets | None
    ) -> tuple[Self, TrainingData]:
        known = known or cls.from_scratch()
        every, train, valid = read_splits(cls.read, lambda example: example.digest, setup.data)
        task = cls(setup, known._replace(facts=known.facts | cls.learn(every, known.facts)))
        prints = {
            key: digest([example._replace(file="") for example in examples])
            for key, examples in (("data.train", every), ("data.valid", valid))
        }
        return task, TrainingData(task.batches(train, size, seed), valid, prints)

    @classmethod
    def sketch(cls, setup: Setup, size: BatchSize) -> tuple[Self, Batch]:
        task = cls(setup, TaskAssets(None, {}))
        return task, shapes_of(task.largest_row(), size.rows(task.row_tokens))

    @classmethod
    @abc.abstractmethod
    def from_scratch(cls) -> TaskAssets:
        """What stands in for a starting model's tokenizer and facts."""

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
        """What a row counts towards `train.batch_tokens`."""

    @abc.abstractmethod
    def largest_row(self) -> Arrays: ...

    @abc.abstractmethod
    def rooms(self, examples: Sequence[Any], training: bool) -> Sequence[Hashable]:
        """Checks the examples, and gives what decides each one's shapes: a few values in all."""

    @abc.abstractmethod
    def row(self, example: Any, room: Any, chance: Chance) -> Arrays: ...

    def batches(self, examples: Sequence[Any], size: BatchSize, seed: int | None = None) -> Batches:
        rooms, groups = self.rooms(examples, training=seed is not None), defaultdict(list)
        for number, room in enumerate(rooms):
            groups[room].append(number)

        def row(number: int, epoch: int) -> Arrays:
            chance = None if seed is None else np.random.default_rng([seed, epoch, number])
            return self.row(examples[number], rooms[number], chance)

        return RowBatches(list(groups.values()), row, size.rows(self.row_tokens), seed or 0)

    def tokens(self, batch: Batch) -> Array:
        return batch["weights"].sum().astype("int32") * self.work(batch).tokens  # type: ignore[no-any-return]

    def inputs_at(self, place: str) -> Iterable[str]:
        return media.find(place, self.suffixes)

    def is_one(self, inputs: Any) -> bool:
        """A folder, an archive or a glob stands for the files in it."""
        if not isinstance(inputs, str | os.PathLike):
            return not isinstance(inputs, list | tuple) and hasattr(inputs, "__array_interface__")
        place = os.fspath(inputs)
        is_glob = glob.has_magic(place) and not os.path.exists(place) and "://" not in place
        return not (os.path.isdir(place) or is_glob or place.lower().endswith(media.ARCHIVES))


def shapes_of(row: Arrays, rows: int) -> Batch:
    return {name: jax.ShapeDtypeStruct((rows, *x.shape), x.dtype) for name, x in row.items()}


def named(given: Any) -> dict[str, str]:
    """The part of a result that says which file it is for."""
    return {"file": os.fspath(given)} if isinstance(given, str | os.PathLike) else {}
