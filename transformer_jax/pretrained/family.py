"""What a family of published models is: settings of our block, and a table of weight names."""

import dataclasses
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar

import numpy as np

from transformer_jax.errors import UserError
from transformer_jax.models.config import ModelConfig

Json = Mapping[str, Any]
FAMILIES: dict[str, "Family"] = {}
ACTIVATIONS = {
    "relu": "relu",
    "relu2": "squared_relu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "silu": "silu",
    "swish": "silu",
}
LEAVES = {"kernel": "weight", "table": "weight", "scale": "weight", "bias": "bias"}
LEAVES |= {"mean": "running_mean", "variance": "running_var"}
HEADS = {
    "ForSequenceClassification": "classes",
    "ForImageClassification": "classes",
    "ForTokenClassification": "tags",
    "ForQuestionAnswering": "spans",
    "ForObjectDetection": "objects",
}
"""Our name for the head of each of transformers' classes, by the end of the class's name."""
MULTI_LABEL, REGRESSION = "multi_label_classification", "regression"
"""The `problem_type` of a classifier that gives a text any number of labels, or a score."""


@dataclasses.dataclass(frozen=True)
class Link:
    """Where one of our weights is in a checkpoint."""

    names: tuple[str, ...]
    """A checkpoint may use any of them. An export uses the first."""
    kernel: bool = False
    """A convolution's is [outputs, inputs, *size] there, and [*size, inputs, outputs] here."""
    transposed: bool = False
    part: tuple[int, int] = 0, 1
    """Its index in a tensor that joins several projections' outputs, and how many those are."""
    stacked: bool = False
    """Its first axis is that of the experts."""
    offset: int = 0
    """What the checkpoint's model adds to the tensor, as Gemma's norms add 1 to their scales."""
    unused_rows: int = 0
    """Leading rows of the checkpoint's tensor that we drop."""
    spare_axes: int = 0
    """Leading axes of size 1 that only the checkpoint's tensor has."""
    optional: bool = False
    """A constant that is all zeros in a checkpoint that leaves it out."""

    @property
    def output_axis(self) -> int:
        """The axis of the checkpoint's tensor along which its parts are joined."""
        return -1 if self.transposed else int(self.stacked)

    def ours(self, tensor: np.ndarray) -> np.ndarray:
        """Converts a checkpoint's tensor to our layout."""
        tensor = np.array_split(tensor, self.part[1], axis=self.output_axis)[self.part[0]]
        if self.offset:
            tensor = tensor.astype(np.float32) + self.offset
        tensor = tensor.reshape(tensor.shape[self.spare_axes :])[self.unused_rows :]
        if self.kernel and tensor.ndim > 2:
            return np.moveaxis(tensor, (0, 1), (-1, -2))
        return tensor.T if self.transposed else tensor

    def theirs(self, weight: np.ndarray) -> np.ndarray:
        """Converts our weight to the checkpoint's layout. The caller joins fused tensors."""
        if self.offset:
            weight = weight - self.offset
        if self.unused_rows:
            weight = np.pad(weight, ((self.unused_rows, 0), (0, 0)))
        if self.kernel and weight.ndim > 2:
            weight = np.moveaxis(weight, (-1, -2), (0, 1))
        return (weight.T if self.transposed else weight)[(None,) * self.spare_axes]


class Family:
    """The tables that map a published architecture to our settings and weights, and back.

    A subclass registers itself under its `name`, which is the `model_type` in `config.json`.

    Example:
        from transformer_jax.pretrained.llama import Llama


        class Aquila(Llama):
            name = "aquila"
            architectures = {"language-model": "AquilaForCausalLM"}
    """

    name: ClassVar[str]
    base: ClassVar[str]
    """The prefix of the body's tensors in a checkpoint with a head. In the tables it is `~`."""
    architectures: ClassVar[dict[str, str]]
    """transformers' class for each task."""
    fixed: ClassVar[dict[str, Any]]
    """Our settings that all members share."""
    keys: ClassVar[dict[str, tuple[str, Any]]]
    """For each other setting, its key in `config.json` and transformers' default."""
    only: ClassVar[dict[str, Any]] = {}
    """Keys of `config.json` of which we support one value."""
    modules: ClassVar[dict[str, str]]
    """Their name for each of our modules. `#` is a layer's number, and `|` separates aliases.
    `*` is an expert's number, where a checkpoint has a tensor for each."""
    ignored: ClassVar[str] = "(?!)"
    """A pattern for tensors that transformers does not use for our tasks either."""
    unused_positions: ClassVar[int] = 0
    """Rows at the start of the position table that no token uses."""
    padding_id: ClassVar[int | None] = None
    """The id that its models take for padding, if an export must give that id to the pad token."""
    imposes_tokenizer: ClassVar[bool] = False
    """Whether transformers reads it with the family's tokenizer, whatever its files say."""
    reads_text: ClassVar[bool] = True
    """Whether its checkpoints have a tokenizer."""
    own_generation: ClassVar[tuple[str, ...]] = ()
    """Keys of `generation_config.json` that are not read, because the task handles them."""
    task_parameters: ClassVar[dict[str, str]] = {}
    """For a task, the entry of `task_specific_params` in `config.json` that has its settings."""

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            FAMILIES[cls.name] = cls()

    @property
    def generates(self) -> bool:
        """Whether its models write text: they have token embeddings and a decoder."""
        return "embedding" in self.modules and self.has_stack("decoder")

    def has_stack(self, stack: str) -> bool:
        return any(name.startswith(f"{stack}.") for name in self.modules)

    def head(self, task: str) -> str | None:
        """The head with labels that the task's class has, if any."""
        name = self.architectures.get(task, "")
        return next((head for suffix, head in HEADS.items() if name.endswith(suffix)), None)

    def is_headless(self, task: str) -> bool:
        """Whether the task's class is an encoder alone, such as `BertModel`."""
        return self.architectures.get(task, "").endswith("Model") and not self.generates

    def settings(self, config: Json) -> dict[str, Any]:
        """Our model settings for a `config.json`."""
        for key, value in {"quantization_config": None, "pruned_heads": {}, **self.only}.items():
            if config.get(key) not in (value, None):
                raise self.unsupported(key, config[key])
        found = {ours: config.get(key, default) for ours, (key, default) in self.keys.items()}
        if "activation" in found:
            if found["activation"] not in ACTIVATIONS:
                raise self.unsupported(self.keys["activation"][0], found["activation"])
            found["activation"] = ACTIVATIONS[found["activation"]]
        if self.unused_positions:
            found["context"] -= self.unused_positions
        return {"scale_embeddings": False, **self.fixed, **found}

    def task_settings(self, task: str) -> dict[str, Any]:
        """The model settings that follow from the task."""
        if not (self.generates and self.head(task)):
            return {}
        return {"backbone": "encoder-decoder" if self.has_stack("encoder") else "decoder"}

    def more_settings(self, read: Callable[[str], Json]) -> dict[str, Any]:
        """The model settings that are in other files, which `read` gives by name."""
        return {}

    def stored_settings(
        self, names: Iterable[str], read: Callable[[str], np.ndarray]
    ) -> dict[str, Any]:
        """The model settings that are kept as tensors."""
        return {}

    def constants(self, model: ModelConfig) -> dict[str, np.ndarray]:
        """The tensors that `stored_settings` reads, by their names without `base`."""
        return {}

    def facts(self, read: Callable[[str], Json]) -> dict[str, Any]:
        """What its task needs beside the settings and the labels, such as pixel statistics."""
        return {}

    def files(self, model: ModelConfig, facts: Json) -> dict[str, Any]:
        """The JSON files, or parts of them, from which `more_settings` and `facts` would read."""
        return {}

    def config(self, model: ModelConfig) -> dict[str, Any]:
        """The `config.json` nearest to our settings."""
        values = model.resolved() | {
            "context": model.context + self.unused_positions,
            "activation": next(k for k, ours in ACTIVATIONS.items() if ours == model.activation),
        }
        return {"model_type": self.name} | {key: values[s] for s, (key, _) in self.keys.items()}

    def link(self, weight: str, model: ModelConfig) -> Link | None:
        """Where a weight is in a checkpoint, or None if this family has no such weight."""
        module, _, leaf = weight.rpartition(".")
        layers = re.findall(r"\d+", module)
        general = re.sub(r"\d+", "#", module)
        if general not in self.modules and len(layers) > 1:  # The table may spell out a stage.
            general = general.replace("#", layers.pop(0), 1)
        theirs = self.modules.get(general)
        if theirs is None or leaf not in LEAVES:
            return None
        theirs = theirs.replace("#", "{}")
        return Link(
            tuple(f"{name.format(*layers)}.{LEAVES[leaf]}" for name in theirs.split("|")),
            kernel=leaf == "kernel",
            unused_rows=self.unused_positions if module.endswith("stem.positions") else 0,
        )

    def unsupported(self, key: str, value: object) -> UserError:
        return UserError(
            f"This {self.name} model has {key}={value}, which transformer-jax does not support. "
            "Choose a checkpoint without it."
        )


def blocks(stack: str, theirs: str, parts: Mapping[str, str]) -> dict[str, str]:
    """Table entries for every block of a stack."""
    return {f"{stack}.blocks.#.{ours}": f"{theirs}.#.{name}" for ours, name in parts.items()}


def fused(link: Link | None, weight: str, *groups: str) -> Link | None:
    """Places a link within its tensor. A group names the modules that one tensor joins."""
    module = weight.split(".")[-2:][0]
    for names in map(str.split, groups):
        if link and module in names:
            return dataclasses.replace(link, part=(names.index(module), len(names)))
    return link


def with_defaults(keys: Mapping[str, tuple[str, Any]], **defaults: Any) -> dict[str, Any]:
    """A relative's `keys`, with other defaults for some settings."""
    return {ours: (key, defaults.get(ours, usual)) for ours, (key, usual) in keys.items()}


def attention(ours: str, theirs: str, projections: str) -> dict[str, str]:
    """Table entries for the query, key, value and output projections, named in that order."""
    pairs = zip(("query", "key", "value", "output"), projections.split(), strict=True)
    return {f"{ours}.{part}": f"{theirs}.{name}" for part, name in pairs}
