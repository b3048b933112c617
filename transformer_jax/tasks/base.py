"""The interface between a task and the trainer, the predictor and the commands."""

import abc
import dataclasses
import itertools
import json
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, Generic, Literal, NamedTuple, Self

from jax.sharding import Mesh
from jaxtyping import Array, Float
from typing_extensions import TypeVar

from transformer_jax.data.config import MAIN, DataConfig
from transformer_jax.data.formats import fasta
from transformer_jax.data.io import files
from transformer_jax.data.pipeline.batches import Batches, BatchSize
from transformer_jax.data.pipeline.survey import DataSize
from transformer_jax.data.tokenizers.tokenizer import Tokenizer
from transformer_jax.errors import UserError, suggest
from transformer_jax.hardware.compute import Compute
from transformer_jax.inference.config import DecodeConfig
from transformer_jax.layers.dropout import Key
from transformer_jax.models.config import ModelConfig
from transformer_jax.models.cost import Work
from transformer_jax.tasks.attention_views import View
from transformer_jax.tasks.tuning_config import TuningConfig
from transformer_jax.utils.flax import nnx
from transformer_jax.utils.settings import Settings

Model = TypeVar("Model", bound=nnx.Module, default=Any)
Batch = Mapping[str, Any]
"""Arrays with the same number of rows. A row of zeros is padding, and has no weight."""
Scores = dict[str, Any]
Result = dict[str, Any]
Samples = list[dict[str, str]]
PlotKind = Literal["bars", "pictures", "boxes", "contact map", "forecast", "ranking"]

TASKS: dict[str, type["Task"]] = {}
FACTS, HELD_OUT = "task.json", "held-out.jsonl"
REFERENCE = "reference."
"""Goes before the names of the weights that `Task.build_for_training` adds."""


class Setup(Settings):
    """The part of a config that a task reads."""

    task: str = "translation"
    """What the model does, such as `translation` or `classification`."""
    data: DataConfig = DataConfig()
    model: ModelConfig = ModelConfig()
    decode: DecodeConfig = DecodeConfig()
    tuning: TuningConfig = TuningConfig()


class Loss(NamedTuple):
    """The loss of a batch, as sums. Microbatches and devices add them up, and then divide once.

    Attributes:
        objective: What training minimises.
        weight: The number of tokens or examples that were summed.

    Example:
        loss = tj.Loss(objective=6.0, total=6.0, weight=3.0, metrics={"accuracy": 2.0})
    """

    objective: Float[Array, ""]
    total: Float[Array, ""]
    """What is reported: the objective without label smoothing. It need not have a gradient."""
    weight: Float[Array, ""]
    metrics: Mapping[str, Float[Array, ""]] = {}
    """Further sums by name. Each is logged after it has been divided by `weight`."""


class TaskAssets(NamedTuple):
    """What a trained model needs beside its weights."""

    tokenizer: Tokenizer | None
    facts: dict[str, Any]
    """What the task learned from the data, such as the labels. A run stores it as task.json."""


@dataclasses.dataclass(frozen=True)
class TrainingData:
    batches: Batches
    valid: Sequence[Any]
    fingerprints: dict[str, str]
    """A digest of the files behind each data setting. A run resumes only if none has changed."""
    valid_by_corpus: Mapping[str, Sequence[Any]] | None = None
    """The same examples as `valid`, by the name of their corpus, if the task mixes corpora."""

    def valid_of(self, corpus: str) -> Sequence[Any]:
        return self.valid if self.valid_by_corpus is None else self.valid_by_corpus[corpus]


class Task(abc.ABC, Generic[Model]):
    """What a model is trained and used for. A subclass with a `name` is a value of `task`.

    Every task defines `build` and `predict`. One that can be trained also defines `prepare`,
    `sketch`, `read`, `batches`, `loss`, `work` and `assess`. The other methods have defaults.

    Example:
        class Shouting(type(translator.task)):
            name = "shouting"

            def brief(self, result):
                return result["text"].upper()
    """

    name: ClassVar[str]
    """The value of the setting `task` that chooses it."""
    aliases: ClassVar[tuple[str, ...]] = ()
    body: ClassVar[str]
    """The kind of model, such as "encoder". Tasks with the same body can start from each other."""
    other_bodies: ClassVar[tuple[str, ...]] = ()
    """Further kinds of model that this task can start from, as its `model.backbone`."""
    weighs: ClassVar[str | None] = None
    """What `Loss.weight` counts, such as "tokens", if `evaluate` should report that count."""
    reads_text: ClassVar[bool] = True
    """Whether the task has a tokenizer."""
    takes_files: ClassVar[bool] = False
    """Whether each input is a whole file, given by its path."""
    splits_itself: ClassVar[bool] = False
    """Whether the task keeps a part of `data.train` to test on when there is no `data.test`."""
    one_line: ClassVar[bool] = True
    """Whether the command line escapes line breaks, so that each result takes one line."""
    plot: ClassVar[PlotKind | None] = None
    """How `predict --plot` draws the results."""
    higher_is_better: ClassVar[tuple[str, ...]] = ()
    """Names of scores of `assess`, or of `Loss.metrics`. Each validation logs them, and
    `train.select_by` can name them."""
    lower_is_better: ClassVar[tuple[str, ...]] = ()
    """The same, for scores such as an error rate."""
    keeps_outputs: ClassVar[bool] = False
    """Whether `assess` returns every example's prediction, for the run to store and `analyse`."""
    has_loss: ClassVar[bool] = True
    """If not, `evaluate` gives only the scores of `assess`."""
    has_reference: ClassVar[bool] = False
    """Whether the loss compares the model with the one that it started from."""
    teacher: "Task | None" = None
    """The task of `tuning.teacher`, while that is distilled."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "name" in vars(cls):
            _register(cls, (cls.name, *vars(cls).get("aliases", ())))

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

    @property
    def labels(self) -> list[str]:
        """The name of each output of the model's head, if they have names."""
        return []

    def has_labels_of(self, facts: Mapping[str, Any]) -> bool:
        return not self.labels or self.labels in facts.values()

    # Predicting

    @abc.abstractmethod
    def build(self, rngs: nnx.Rngs, compute: Compute) -> Model:
        """Returns the untrained model."""

    @abc.abstractmethod
    def predict(
        self, model: Model, mesh: Mesh, inputs: Mapping[int, Any], decode: DecodeConfig
    ) -> list[Result]:
        """Returns a dict for each input, in order, as `predict --json` prints it.

        `inputs` maps each input's number, counted from 0, to the input. The number names the
        input in messages, and seeds its sampling.
        """

    def stream(
        self,
        model: Model,
        mesh: Mesh,
        given: Any,
        decode: DecodeConfig,
        write: Callable[[str], Any],
    ) -> None:
        """Calls `write` with what `show` gives after the `echo`, piece by piece if it can."""
        write(self.show(given, self.predict(model, mesh, {0: given}, decode)[0]))

    def echo(self, given: Any, decode: DecodeConfig) -> str:
        """Returns the text that is printed before an output: the input, if that continues it."""
        return ""

    def score(
        self, model: Model, mesh: Mesh, inputs: Mapping[int, Any], decode: DecodeConfig
    ) -> list[Result]:
        """Returns the log-probability of each text or pair, as `score --json` prints it."""
        raise UserError(f"The task {self.name} scores no text. Language models and translators do.")

    def attention(self, model: Model, mesh: Mesh, given: Any, decode: DecodeConfig) -> list[View]:
        """Returns the model's attention weights on one input."""
        raise UserError(f"The task {self.name} does not show its attention.")

    def inputs_at(self, place: str) -> Iterable[str]:
        """Returns the inputs in a file, folder or glob: its lines, or its FASTA records."""
        matches, encoding = files.find(place), self.setup.data.encoding
        if self.takes_files:
            return [file.name for file in matches]
        return itertools.chain.from_iterable(
            fasta.read(file, encoding)
            if file.suffix in fasta.SUFFIXES
            else files.without_line_feeds(file.lines(encoding))
            for file in matches
        )

    def is_one(self, inputs: Any) -> bool:
        """Returns whether a caller passed a single input rather than a list of them."""
        return isinstance(inputs, str | Mapping) or (
            self.takes_files and isinstance(inputs, os.PathLike)
        )

    def brief(self, result: Result) -> Any:
        """Returns the main part of a result, which is what calling a loaded model gives."""
        return result["text"]

    def show(self, given: Any, result: Result) -> str:
        """Returns the result for an input as the command line prints it."""
        return str(self.brief(result))

    def for_export(self) -> tuple[str, Tokenizer | None, DecodeConfig]:
        """Returns the task's name, tokenizer and decoding settings as an export should have them.

        With these, transformers encodes inputs and generates outputs as this task does.
        """
        return self.name, self.assets.tokenizer, self.setup.decode

    @classmethod
    def upgrade(
        cls, setup: Setup, validation: Callable[[tuple[str, ...]], Iterable[Any]]
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """Returns the facts and the changed settings of an older run, which stored no facts.

        `validation(fields)` yields the run's validation records, if they are still at hand.
        """
        return {}, {}

    # Training and scoring

    @classmethod
    def variant(cls, data: DataConfig) -> type["Task"]:
        """Returns the task to train on this data: this one, or a related one that suits it."""
        return cls

    @classmethod
    def adapt(cls, tokenizer: Tokenizer) -> Tokenizer:
        """Returns another model's tokenizer with what this task needs, such as a template."""
        return tokenizer

    @classmethod
    def prepare(
        cls, setup: Setup, size: BatchSize, seed: int, known: TaskAssets | None
    ) -> tuple[Self, TrainingData]:
        """Reads the training data, and returns the task with its batches and validation examples.

        `known` has the tokenizer and facts of the model that training starts from, if any.
        """
        raise cls._only_predicts("prepare")

    @classmethod
    def measure(cls, setup: Setup) -> DataSize | None:
        """Returns the size of the training data, if it is text, for `model.size` to go by."""
        return None

    @classmethod
    def sketch(cls, setup: Setup, size: BatchSize) -> tuple[Self, Batch]:
        """Returns the task and the shapes of its largest batch without reading data, for `plan`."""
        raise cls._only_predicts("sketch")

    def build_for_training(self, rngs: nnx.Rngs, compute: Compute) -> Model:
        """Returns the model, with a frozen `reference` if it has a teacher or needs its start."""
        model: Any = self.build(rngs, compute)
        if self.teacher or (self.has_reference and not self.setup.model.lora_rank):
            model.reference = (self.teacher or self).build(rngs, compute)
        return model  # type: ignore[no-any-return]

    def read(self, spec: str, config: DataConfig) -> Sequence[Any]:
        """Returns the examples in the files that `spec`, such as `data.test`, names."""
        raise self._only_predicts("read")

    def batches(self, examples: Sequence[Any], size: BatchSize) -> Batches:
        """Returns batches for scoring. One epoch of them holds each example once."""
        raise self._only_predicts("batches")

    def loss(
        self, model: Model, batch: Batch, dropout_key: Key = None, label_smoothing: float = 0.0
    ) -> Loss:
        """Returns the loss, summed over a batch. Dropout is on only if there is a key."""
        raise self._only_predicts("loss")

    def work(self, batch: Batch) -> Work:
        """Returns the compute and memory that one row of a batch with these shapes takes."""
        raise self._only_predicts("work")

    def assess(
        self, model: Model, mesh: Mesh, examples: Sequence[Any], loss: float
    ) -> tuple[Scores, Samples]:
        """Returns the task's scores on examples whose mean loss is `loss`, and some predictions."""
        raise self._only_predicts("assess")

    def samples(self, model: Model, mesh: Mesh, examples: Sequence[Any]) -> Samples:
        """Returns further outputs for a run's report, which `evaluate` need not compute."""
        return []

    def analyse(self, outputs: Samples) -> dict[str, Samples]:
        """Returns tables for a run's report, by title, from the outputs that the run keeps."""
        return {}

    @classmethod
    def compare_outputs(cls, setup: Setup, runs: Mapping[str, Samples]) -> dict[str, Samples]:
        """Returns tables for a comparison, by title, from the outputs that several runs keep."""
        return {}

    def scored_bytes(self, examples: Sequence[Any]) -> int:
        """Returns the size of the text that the loss is over, if bits per byte are to be given."""
        return 0

    def tokens(self, batch: Batch) -> Array:
        """Returns how many tokens, padding aside, the last stack reads. Throughput counts these."""
        return (batch.get("segments", batch["weights"]) > 0).sum()  # type: ignore[no-any-return]

    def files(self, data: TrainingData) -> dict[str, str]:
        """Returns the text of each file that the task keeps in a run folder, by file name."""
        texts = self.tokenizer.files() if self.reads_text else {}
        texts = texts | {FACTS: json.dumps(self.facts)}
        for corpus in self.setup.data.each_corpus():
            if not (corpus.valid or self.splits_itself) and (held := data.valid_of(corpus.name)):
                rows = (json.dumps(self.as_row(example), ensure_ascii=False) for example in held)
                texts[held_out_name(corpus.name)] = "".join(f"{row}\n" for row in rows)
        return texts

    def as_row(self, example: Any) -> dict[str, Any]:
        """Returns an example as a JSON object that `read` can read back."""
        return dict(example._asdict())

    @classmethod
    def _only_predicts(cls, method: str) -> UserError:
        return UserError(
            f"The task {cls.name} only predicts, as it defines no `{method}`. Train or score the "
            f"model with another task; `predict --task {cls.name}` can then use that run."
        )


def held_out_name(corpus: str) -> str:
    """The file in which a run keeps the examples that it held out of a corpus."""
    return HELD_OUT if corpus == MAIN else f"held-out.{corpus}.jsonl"


def _register(task: type[Task], names: Sequence[str]) -> None:
    """A class may be defined again, as when a notebook's cell is run twice. No other may."""
    for name in names:
        owner = TASKS.get(name, task)
        if (owner.__module__, owner.__qualname__) != (task.__module__, task.__qualname__):
            raise UserError(
                f"The task name {name!r} belongs to {owner.__module__}.{owner.__qualname__}. "
                f"Give {task.__qualname__} another."
            )
    TASKS.update(dict.fromkeys(names, task))


def find_task(name: str) -> type[Task]:
    if name not in TASKS:
        names = {task.name for task in TASKS.values()}
        raise UserError(f"There is no task {name!r}. {suggest(name, names)}")
    return TASKS[name]


def sample_indices(count: int) -> range:
    """Up to ten evenly spread indices, of the examples that a report shows."""
    return range(0, count, max(count // 10, 1))[:10]
