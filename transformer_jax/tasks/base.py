"""What a task gives the trainer and the commands."""

import abc
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self

from jax.sharding import Mesh
from jaxtyping import Array, Float

from transformer_jax._flax import nnx
from transformer_jax.data.batches import Batches, BatchSize
from transformer_jax.data.config import DataConfig
from transformer_jax.decoding.config import DecodeConfig
from transformer_jax.errors import UserError, suggest
from transformer_jax.hardware import Compute
from transformer_jax.layers.dropout import Key
from transformer_jax.models.config import ModelConfig
from transformer_jax.models.cost import Work
from transformer_jax.settings import Settings
from transformer_jax.storage import Folder

Batch = Mapping[str, Any]
"""Arrays with the same number of rows. A row of zeros is padding, and weighs nothing."""
Scores = dict[str, Any]

TASKS: dict[str, type["Task"]] = {}


class Setup(Settings):
    """The part of a config that a task reads."""

    task: str = "translation"
    data: DataConfig = DataConfig()
    model: ModelConfig = ModelConfig()
    decode: DecodeConfig = DecodeConfig()


class Loss(NamedTuple):
    """Sums, never means, so that batches split in any way add up to the same."""

    objective: Float[Array, ""]
    """What training minimises."""
    total: Float[Array, ""]
    """What is reported: the objective without label smoothing."""
    weight: Float[Array, ""]
    """The number of real tokens or examples."""


@dataclasses.dataclass(frozen=True)
class TrainingData:
    batches: Batches
    valid: Sequence[Any]
    fingerprints: dict[str, str]
    """A digest of what each setting's files hold. A run resumes only if these are the same."""


class Task(abc.ABC):
    """A subclass with a `name` can be chosen by the setting `task`."""

    name: ClassVar[str]
    tokenizer: Any = None

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            TASKS[cls.name] = cls

    def __init__(self, setup: Setup) -> None:
        self.setup = setup

    @classmethod
    @abc.abstractmethod
    def prepare(
        cls, setup: Setup, size: BatchSize, seed: int, saved: Folder | None
    ) -> tuple[Self, TrainingData]:
        """Reads the training data. `saved` is the run that is being resumed, if any."""

    @classmethod
    @abc.abstractmethod
    def restore(cls, setup: Setup, folder: Folder) -> Self:
        """The task of a run, from the files that `files` gave."""

    @classmethod
    @abc.abstractmethod
    def sketch(cls, setup: Setup, size: BatchSize) -> tuple[Self, Batch]:
        """The task without its data, and the shapes of its largest batch, for planning."""

    @abc.abstractmethod
    def files(self, data: TrainingData) -> dict[str, str]:
        """What a run folder must hold for `restore`, by file name."""

    @abc.abstractmethod
    def build(self, rngs: nnx.Rngs, compute: Compute) -> nnx.Module: ...

    @abc.abstractmethod
    def loss(
        self, model: Any, batch: Batch, dropout_key: Key = None, label_smoothing: float = 0.0
    ) -> Loss: ...

    @abc.abstractmethod
    def work(self, batch: Batch) -> Work:
        """What each row of a batch with these shapes costs."""

    @abc.abstractmethod
    def read(self, spec: str, config: DataConfig) -> Sequence[Any]:
        """The examples of a validation or test split."""

    @abc.abstractmethod
    def batches(self, examples: Sequence[Any], size: BatchSize) -> Batches:
        """Batches of which one epoch holds each example once."""

    @abc.abstractmethod
    def predict(
        self, model: Any, mesh: Mesh, inputs: Mapping[int, Any], decode: DecodeConfig
    ) -> list[dict[str, Any]]:
        """One result for each input. Its number, from 0, names it in messages and seeds it."""

    @abc.abstractmethod
    def assess(
        self, model: Any, mesh: Mesh, examples: Sequence[Any], loss: float
    ) -> tuple[Scores, list[dict[str, str]]]:
        """The task's own scores, given the mean loss, and a few predictions to show."""

    def samples(self, model: Any, mesh: Mesh, examples: Sequence[Any]) -> list[dict[str, str]]:
        """Outputs for the report that take work of their own, beyond those of `assess`."""
        return []

    def brief(self, result: Mapping[str, Any]) -> Any:
        """The main part of a result: what calling a loaded model returns."""
        return result["text"]

    def show(self, given: Any, result: Mapping[str, Any]) -> str:
        """A result as the command line prints it."""
        return str(self.brief(result))


def find_task(name: str) -> type[Task]:
    if name not in TASKS:
        raise UserError(f"There is no task {name!r}. {suggest(name, TASKS)}")
    return TASKS[name]
