"""What a task gives the trainer and the commands."""

import abc
import dataclasses
import itertools
import json
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self

from jax.sharding import Mesh
from jaxtyping import Array, Float

from transformer_jax.data.config import DataConfig
from transformer_jax.data.formats import fasta
from transformer_jax.data.io import files
from transformer_jax.data.pipeline.batches import Batches, BatchSize
from transformer_jax.data.tokenizers.tokenizer import Tokenizer
from transformer_jax.errors import UserError, suggest
from transformer_jax.hardware.compute import Compute
from transformer_jax.inference.config import DecodeConfig
from transformer_jax.layers.dropout import Key
from transformer_jax.models.config import ModelConfig
from transformer_jax.models.cost import Work
from transformer_jax.tasks.attention_views import View
from transformer_jax.utils.flax import nnx
from transformer_jax.utils.settings import Settings

Batch = Mapping[str, Any]
"""Arrays with the same number of rows. A row of zeros is padding, and weighs nothing."""
Scores = dict[str, Any]
Result = dict[str, Any]
Samples = list[dict[str, str]]

TASKS: dict[str, type["Task"]] = {}
FACTS, HELD_OUT = "task.json", "held-out.jsonl"


class Setup(Settings):
    """The part of a config that a task reads."""

    task: str = "translation"
    """What the model does, such as `translation` or `classification`."""
    data: DataConfig = DataConfig()
    model: ModelConfig = ModelConfig()
    decode: DecodeConfig = DecodeConfig()


class Loss(NamedTuple):
    """Sums, never means, so that batches split in any way add up to the same."""

    objective: Float[Array, ""]
    """What training minimises."""
    total: Float[Array, ""]
    """What is reported: the objective without label smoothing. It need not have a gradient."""
    weight: Float[Array, ""]
    """The number of real tokens or examples."""
    metrics: Mapping[str, Float[Array, ""]] = {}
    """Further sums by name, such as of right answers. Each is logged divided by `weight`."""


class TaskAssets(NamedTuple):
    """What a trained model brings beside its weights."""

    tokenizer: Tokenizer | None
    facts: dict[str, Any]
    """What its task learned from the data, such as the labels."""


@dataclasses.dataclass(frozen=True)
class TrainingData:
    batches: Batches
    valid: Sequence[Any]
    fingerprints: dict[str, str]
    """A digest of what each setting's files hold. A run resumes only if these are the same."""


class Task(abc.ABC):
    """A subclass with a `name` can be chosen by the setting `task`."""

    name: ClassVar[str]
    aliases: ClassVar[tuple[str, ...]] = ()
    body: ClassVar[str]
    """The kind of model, such as "encoder". Tasks of one body can start from each other."""
    weighs: ClassVar[str | None] = None
    """What a loss's weight counts, if that is worth reporting."""
    reads_text: ClassVar[bool] = True
    """Otherwise it has no tokenizer."""
    takes_files: ClassVar[bool] = False
    """An input is a whole file, given by its path."""
    splits_itself: ClassVar[bool] = False
    """A part of `data.train` is kept for testing, and scored unless there is a `data.test`."""
    one_line: ClassVar[bool] = True
    """The command line prints each result on one line."""

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            TASKS.update(dict.fromkeys((cls.name, *vars(cls).get("aliases", ())), cls))

    def __init__(self, setup: Setup, known: TaskAssets) -> None:
        self.setup, self.assets, self.facts = setup, known, known.facts
        self.context = setup.model.context

    @property
    def tokenizer(self) -> Tokenizer:
        if self.assets.tokenizer is None:
            raise AttributeError(f"The task {self.name} has no tokenizer.")
        return self.assets.tokenizer

    @property
    def vocabulary(self) -> int:
        return self.setup.model.vocabulary or self.tokenizer.size

    # Training

    @classmethod
    def variant(cls, data: DataConfig) -> type["Task"]:
        """The task that suits the training data, where a near relative does better."""
        return cls

    @classmethod
    @abc.abstractmethod
    def prepare(
        cls, setup: Setup, size: BatchSize, seed: int, known: TaskAssets | None
    ) -> tuple[Self, TrainingData]:
        """Reads the training data. `known` is from the model that training goes on from."""

    @classmethod
    @abc.abstractmethod
    def sketch(cls, setup: Setup, size: BatchSize) -> tuple[Self, Batch]:
        """The task without its data, and the shapes of its largest batch, for planning."""

    @abc.abstractmethod
    def build(self, rngs: nnx.Rngs, compute: Compute) -> nnx.Module:
        """The untrained model."""

    @abc.abstractmethod
    def loss(
        self, model: Any, batch: Batch, dropout_key: Key = None, label_smoothing: float = 0.0
    ) -> Loss:
        """Summed over a batch. With a key, the model trains."""

    @abc.abstractmethod
    def work(self, batch: Batch) -> Work:
        """What each row of a batch with these shapes costs."""

    def tokens(self, batch: Batch) -> Array:
        """The real tokens of a batch that go through the last stack, for the figures of speed."""
        return (batch.get("segments", batch["weights"]) > 0).sum()  # type: ignore[no-any-return]

    def files(self, data: TrainingData) -> dict[str, str]:
        """What a run folder holds of the task, by file name."""
        kept = (self.tokenizer.files() if self.reads_text else {}) | {FACTS: json.dumps(self.facts)}
        if not (self.setup.data.valid or self.splits_itself):
            rows = (json.dumps(self.as_row(example), ensure_ascii=False) for example in data.valid)
            kept[HELD_OUT] = "".join(f"{row}\n" for row in rows)
        return kept

    def as_row(self, example: Any) -> dict[str, Any]:
        """An example as a JSON object that `read` takes."""
        return dict(example._asdict())

    # Scoring

    @abc.abstractmethod
    def read(self, spec: str, config: DataConfig) -> Sequence[Any]:
        """The examples of a validation or test split."""

    @abc.abstractmethod
    def batches(self, examples: Sequence[Any], size: BatchSize) -> Batches:
        """Batches of which one epoch holds each example once."""

    @abc.abstractmethod
    def assess(
        self, model: Any, mesh: Mesh, examples: Sequence[Any], loss: float
    ) -> tuple[Scores, Samples]:
        """The task's own scores, given the mean loss, and a few predictions to show."""

    def samples(self, model: Any, mesh: Mesh, examples: Sequence[Any]) -> Samples:
        """Outputs for the report that take work of their own, beyond those of `assess`."""
        return []

    # Predicting

    @abc.abstractmethod
    def predict(
        self, model: Any, mesh: Mesh, inputs: Mapping[int, Any], decode: DecodeConfig
    ) -> list[Result]:
        """One result for each input. Its number, from 0, names it in messages and seeds it."""

    def stream(
        self, model: Any, mesh: Mesh, given: Any, decode: DecodeConfig, write: Callable[[str], Any]
    ) -> None:
        """Writes what `show` gives for one input, in pieces if they come one by one."""
        write(self.show(given, self.predict(model, mesh, {0: given}, decode)[0]))

    def attention(self, model: Any, mesh: Mesh, given: Any, decode: DecodeConfig) -> list[View]:
        """The model's attention weights on one input."""
        raise UserError(f"The task {self.name} does not show its attention.")

    def inputs_at(self, place: str) -> Iterable[str]:
        """The inputs in a file, folder or glob: for text, each line, or each record of FASTA."""
        found, encoding = files.find(place), self.setup.data.encoding
        if self.takes_files:
            return [file.name for file in found]
        return itertools.chain.from_iterable(
            fasta.read(file, encoding)
            if file.suffix in fasta.SUFFIXES
            else files.without_line_feeds(file.lines(encoding))
            for file in found
        )

    def is_one(self, inputs: Any) -> bool:
        """Whether a caller has given one input, and not a list of them."""
        return isinstance(inputs, str | Mapping) or (
            self.takes_files and isinstance(inputs, os.PathLike)
        )

    def brief(self, result: Result) -> Any:
        """The main part of a result: what calling a loaded model returns."""
        return result["text"]

    def show(self, given: Any, result: Result) -> str:
        """A result as the command line prints it."""
        return str(self.brief(result))

    # Exporting

    @property
    def labels(self) -> list[str]:
        return []

    def for_export(self) -> tuple[str, Tokenizer | None, DecodeConfig]:
        """The task's name among the families, and all that makes others read and write as we do."""
        return self.name, self.assets.tokenizer, self.setup.decode


def find_task(name: str) -> type[Task]:
    if name not in TASKS:
        names = {task.name for task in TASKS.values()}
        raise UserError(f"There is no task {name!r}. {suggest(name, names)}")
    return TASKS[name]


def texts_of(inputs: Mapping[int, Any]) -> list[str]:
    for number, given in inputs.items():
        if not isinstance(given, str):
            raise UserError(f"Input {number + 1} is a {type(given).__name__}. Give it as text.")
    return list(inputs.values())


def some(count: int) -> range:
    """Up to ten evenly spread places, for samples."""
    return range(0, count, max(count // 10, 1))[:10]
