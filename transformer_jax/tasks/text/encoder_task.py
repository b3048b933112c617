"""The base of the tasks that train a head on an encoder, from examples that fit in memory."""

import abc
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float

from transformer_jax.data.config import DataConfig
from transformer_jax.data.io.files import digest
from transformer_jax.data.pipeline import corpus, holdout, mixture
from transformer_jax.data.pipeline.batches import Batches, BatchSize, ExampleBatches
from transformer_jax.data.pipeline.draws import Weighted
from transformer_jax.data.pipeline.examples import Arrays, Examples, Listed
from transformer_jax.data.tokenizers.tokenizer import Tokenizer
from transformer_jax.hardware.compute import Compute
from transformer_jax.inference.batching import Input
from transformer_jax.inference.config import DecodeConfig
from transformer_jax.inference.encoders import head_logits
from transformer_jax.layers.block import gather_positions
from transformer_jax.layers.dropout import Key, split
from transformer_jax.models.cost import Work
from transformer_jax.models.encoder import HeadKind, TextEncoder
from transformer_jax.models.text import check_ids
from transformer_jax.tasks.attention_views import View
from transformer_jax.tasks.base import Batch, Loss, Setup, Task, TaskAssets, TrainingData
from transformer_jax.tasks.labels import label_numbers
from transformer_jax.tasks.loss import cross_entropy
from transformer_jax.tasks.text import batching, corpus_task, encoder_inputs
from transformer_jax.utils.flax import nnx


class EncoderTask(Task[TextEncoder]):
    """A task on a text encoder. It learns the tokenizer, holds out data and packs the batches.

    A subclass sets `name` and `head`, and defines `read`, `texts`, `encode`, `predict` and
    `assess`. The default `loss` is the cross-entropy of a label for each token.

    Example:
        class Topics(tj.EncoderTask):
            name, head, per_example = "topics-sketch", "classes", ("targets", "weights")
    """

    body = "encoder"
    head: ClassVar[HeadKind | None]
    """The head of the `TextEncoder`, such as "classes" or "tags"."""
    packs: ClassVar[bool] = True
    """Whether several examples may share a row."""
    per_example: ClassVar[tuple[str, ...]] = ()
    """The arrays of `encode` that have one value for each example, rather than for each token."""

    @classmethod
    def prepare(
        cls, setup: Setup, size: BatchSize, seed: int, known: TaskAssets | None
    ) -> tuple[Self, TrainingData]:
        data, version = setup.data, holdout.version_of(known.facts if known else None)
        corpora = mixture.read_corpora(cls.read, lambda x: cls.texts(x)[0], data, version)
        examples = [example for x in corpora for example in x.examples]
        valid = [example for x in corpora for example in x.valid]
        trained = [
            x._replace(train=cls.fit_to_train(x.train, valid, x.config)) for x in corpora if x.train
        ]
        train = [example for x in trained for example in x.train]
        if known and known.tokenizer:
            tokenizer = known.tokenizer
        elif data.tokenizer:
            tokenizer = Tokenizer.load(data.tokenizer)
        else:
            tokenizer = corpus.learn_from_corpora(trained, cls.texts, data)
        if setup.model.backbone == "encoder":  # Other bodies read texts as they were trained to.
            tokenizer = tokenizer.for_encoders()
        facts = cls.learn(examples, known.facts if known else {}) | {holdout.VERSION_FACT: version}
        if setup.model.max_context and version > 1:
            lengths = np.array(cls.example_lengths([*train, *valid], tokenizer), int)
            setup = batching.with_fitted_context(setup, lengths)
        task = cls(setup, TaskAssets(tokenizer, facts))
        if len(trained) == 1:
            batches = task.batches(train, size, seed)
        else:
            mixed = [Weighted(x.config.name, x.config.weight, x.train) for x in trained]
            batches = task._mixed_batches(mixed, size, seed)
        splits = [(x.config, digest(x.examples), x.valid) for x in corpora]
        return task, corpus_task.training_data(batches, tokenizer, splits)

    @classmethod
    def sketch(cls, setup: Setup, size: BatchSize) -> tuple[Self, Batch]:
        task = cls(setup, TaskAssets(corpus_task.stand_in_tokenizer(setup), {}))
        batch = batching.token_shapes(setup, size, (*batching.TOKEN_ARRAYS, "types"))
        if cls.per_example:
            packed = cls.packs and setup.data.pack
            shape = len(batch["inputs"]), batching.PLANNED_ROW_EXAMPLES if packed else 1
            del batch["targets"]
            for name in cls.per_example:
                batch[name] = jax.ShapeDtypeStruct(
                    shape, "float32" if name == "weights" else "int32"
                )
        return task, batch

    @classmethod
    @abc.abstractmethod
    def read(cls, spec: str, config: Any) -> Sequence[Any]:
        """Returns the examples in the files that `spec` names, as named tuples."""

    @classmethod
    @abc.abstractmethod
    def texts(cls, example: Any) -> Sequence[str]:
        """Returns an example's texts. Examples with the same first text are held out together."""

    @classmethod
    def fit_to_train(
        cls, train: Sequence[Any], valid: Sequence[Any], data: DataConfig
    ) -> Sequence[Any]:
        """Returns the examples to train on, if the task leaves some out."""
        return train

    @classmethod
    def example_lengths(cls, examples: Sequence[Any], tokenizer: Tokenizer) -> list[int]:
        """Returns the context that each example needs, unless examples are read in windows."""
        return []

    @classmethod
    def learn(cls, examples: Sequence[Any], facts: dict[str, Any]) -> dict[str, Any]:
        """Returns the facts to store with the run, given those of the starting model.

        The fact that is named like the `head`, such as "classes", lists the labels.
        """
        return {}

    @abc.abstractmethod
    def encode(self, examples: Sequence[Any]) -> Iterable[Arrays]:
        """Yields each example's arrays: `inputs`, `targets`, `weights`, and any others.

        A batch has them as [rows, length], or those in `per_example` as [rows, examples, ...].
        It also has `segments`, which numbers a row's examples from 1. All padding is 0.
        """

    @property
    def labels(self) -> list[str]:
        return list(self.facts.get(self.head or "", []))

    def label_ids(self, names: Iterable[str]) -> dict[str, int]:
        """Maps label names to their indices in `labels`. An unknown name is a `UserError`."""
        return label_numbers(names, self.labels)

    def build(self, rngs: nnx.Rngs, compute: Compute) -> TextEncoder:
        head = self.head, len(self.labels) or 2
        return TextEncoder(self.setup.model, self.vocabulary, *head, compute=compute, rngs=rngs)

    def batches(self, examples: Sequence[Any], size: BatchSize, seed: int = 0) -> Batches:
        return self._mixed_batches([Weighted("", None, examples)], size, seed)

    def _mixed_batches(
        self, corpora: Sequence[Weighted[Sequence[Any]]], size: BatchSize, seed: int
    ) -> Batches:
        mixed: list[Weighted[Examples]] = []
        for name, weight, examples, _ in corpora:
            listed = Listed(list(self.encode(examples)), self.per_example)
            check_ids(listed.joined["inputs"], self.vocabulary)
            mixed.append(Weighted(name, weight, listed))
        return ExampleBatches(mixed, size, self.context, self.packs and self.setup.data.pack, seed)

    def logits(
        self, model: TextEncoder, batch: Batch, dropout_key: Key
    ) -> Float[Array, "rows length labels"]:
        """Returns the head's output for each token of a batch."""
        keys = split(dropout_key, 2)
        inputs, segment_ids, types = batch["inputs"], batch["segments"], batch.get("types")
        return model.logits(model.hidden(inputs, segment_ids, types, dropout_key=keys[0]), keys[1])

    def example_logits(
        self, model: TextEncoder, batch: Batch, dropout_key: Key
    ) -> Float[Array, "rows examples labels"]:
        """Returns the head's output for each example, to match `per_example`."""
        segment_ids = jnp.arange(batch[self.per_example[0]].shape[1]) + 1
        if model.pooling != "first":
            keys, inputs = (
                split(dropout_key, 2),
                (batch["inputs"], batch["segments"], batch.get("types")),
            )
            return model.logits(
                model.pooled(*inputs, segment_ids[None], dropout_key=keys[0]), keys[1]
            )
        firsts = jnp.argmax(batch["segments"][:, None] == segment_ids[:, None], axis=2)
        return gather_positions(self.logits(model, batch, dropout_key), firsts)

    def loss(
        self,
        model: TextEncoder,
        batch: Batch,
        dropout_key: Key = None,
        label_smoothing: float = 0.0,
    ) -> Loss:
        logits = self.logits(model, batch, dropout_key)
        return cross_entropy(logits, batch["targets"], batch["weights"], label_smoothing)

    def work(self, batch: Batch) -> Work:
        return TextEncoder.work(self.setup.model, len(self.labels), batch["inputs"].shape[1])

    def attention(
        self, model: TextEncoder, mesh: Mesh, given: Any, decode: DecodeConfig
    ) -> list[View]:
        """Takes a text or a pair. A pair is a tuple, or two texts with a tab between them."""
        return encoder_inputs.attention_on_text(model, self.tokenizer, given)

    def predict_logits(
        self, model: TextEncoder, mesh: Mesh, items: Mapping[int, Sequence[str]]
    ) -> list[np.ndarray]:
        """Returns the head's output for each item, which is a list of one text or two."""
        return [logits[0] for logits in head_logits(model, mesh, self.framed(items))]

    def framed(self, items: Mapping[int, Sequence[str]]) -> list[Input]:
        """Returns the `ids` and `types` of each text or pair, with the special tokens around it.

        If a pair does not fit the context, its longer text is truncated first.
        """
        return encoder_inputs.frame_texts(self.tokenizer, self.context, items)
