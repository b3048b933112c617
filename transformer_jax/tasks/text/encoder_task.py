"""What the tasks on an encoder share. Their examples are few enough to keep in memory."""

import abc
import logging
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, Self

import jax
import numpy as np
from jax.sharding import Mesh

from transformer_jax.data.config import DataConfig
from transformer_jax.data.formats.labels import label_key
from transformer_jax.data.io.files import digest
from transformer_jax.data.pipeline import corpus, holdout
from transformer_jax.data.pipeline.batches import Batches, BatchSize, ExampleBatches
from transformer_jax.data.pipeline.examples import Listed
from transformer_jax.data.tokenizers.spelling import spell
from transformer_jax.data.tokenizers.tokenizer import Tokenizer
from transformer_jax.errors import UserError, printable
from transformer_jax.hardware.compute import Compute
from transformer_jax.inference.batching import Input
from transformer_jax.inference.config import DecodeConfig
from transformer_jax.inference.encoders import head_logits
from transformer_jax.layers.dropout import Key, split
from transformer_jax.models.cost import Pass, Work
from transformer_jax.models.encoder import HeadKind, TextEncoder
from transformer_jax.models.text import check_ids
from transformer_jax.tasks import attention_views
from transformer_jax.tasks.base import Batch, Loss, Setup, Task, TaskAssets, TrainingData, texts_of
from transformer_jax.tasks.loss import cross_entropy
from transformer_jax.tasks.text import batching, corpus_task
from transformer_jax.utils.flax import nnx

log = logging.getLogger(__name__)

Encoded = dict[str, Any]
"""Sequences of one length, by name. Only a pair needs `types`."""


class EncoderTask(Task):
    """A task on an encoder of text. It learns the tokenizer, holds data out and packs batches."""

    body = "encoder"
    head: ClassVar[HeadKind | None]
    packs = True

    @classmethod
    def prepare(
        cls, setup: Setup, size: BatchSize, seed: int, known: TaskAssets | None
    ) -> tuple[Self, TrainingData]:
        data, version = setup.data, holdout.version_of(known.facts if known else None)
        every, train, valid = holdout.read_splits(
            cls.read, lambda example: cls.texts(example)[0], data, version
        )
        train = cls.fit_to_train(train, valid, data)
        if known and known.tokenizer:
            tokenizer = known.tokenizer
        elif data.tokenizer:
            tokenizer = Tokenizer.load(data.tokenizer)
        else:
            texts = [part for example in train for part in cls.texts(example)]
            tokenizer = Tokenizer(corpus.learn_from(texts, data, sum(map(len, texts))))
        tokenizer = tokenizer.for_encoders()
        facts = cls.learn(every, known.facts if known else {}) | {holdout.VERSION_FACT: version}
        if setup.model.max_context and version > 1:
            lengths = np.array(cls.example_lengths([*train, *valid], tokenizer), int)
            setup = batching.with_fitted_context(setup, lengths)
        task = cls(setup, TaskAssets(tokenizer, facts))
        prints = corpus_task.fingerprints(digest(every), valid, tokenizer)
        return task, TrainingData(task.batches(train, size, seed), valid, prints)

    @classmethod
    def sketch(cls, setup: Setup, size: BatchSize) -> tuple[Self, Batch]:
        task = cls(setup, TaskAssets(corpus_task.stand_in_tokenizer(setup), {}))
        return task, batching.token_shapes(setup, size, ("inputs", "types", "targets", "segments"))

    @classmethod
    @abc.abstractmethod
    def read(cls, spec: str, config: Any) -> Sequence[Any]:
        """The examples of a split, as named tuples."""

    @classmethod
    @abc.abstractmethod
    def texts(cls, example: Any) -> Sequence[str]:
        """An example's texts. The first is never on both sides of a held-out split."""

    @classmethod
    def fit_to_train(
        cls, train: Sequence[Any], valid: Sequence[Any], data: DataConfig
    ) -> Sequence[Any]:
        return train

    @classmethod
    def example_lengths(cls, examples: Sequence[Any], tokenizer: Tokenizer) -> list[int]:
        """The context that each example needs. Those that are read in windows need none."""
        return []

    @classmethod
    def learn(cls, examples: Sequence[Any], facts: dict[str, Any]) -> dict[str, Any]:
        """The task's facts, given those of the model that it starts from."""
        return {}

    @abc.abstractmethod
    def encode(self, examples: Sequence[Any]) -> Iterable[Encoded]:
        """For each example, `inputs`, `targets` and `weights`, with one value for each token."""

    @property
    def labels(self) -> list[str]:
        return list(self.facts.get(self.head or "", []))

    def build(self, rngs: nnx.Rngs, compute: Compute) -> TextEncoder:
        head = self.head, len(self.labels) or 2
        return TextEncoder(self.setup.model, self.vocabulary, *head, compute=compute, rngs=rngs)

    def batches(self, examples: Sequence[Any], size: BatchSize, seed: int = 0) -> Batches:
        listed = Listed(list(self.encode(examples)))
        check_ids(listed.joined["inputs"], self.vocabulary)
        return ExampleBatches(listed, size, self.context, self.packs and self.setup.data.pack, seed)

    def logits(self, model: TextEncoder, batch: Batch, dropout_key: Key) -> jax.Array:
        """For each token. A text's class stands at its first token, so texts can be packed."""
        keys = split(dropout_key, 2)
        hidden = model.hidden(
            batch["inputs"], batch["segments"], batch.get("types"), dropout_key=keys[0]
        )
        return model.logits(hidden, keys[1])

    def loss(
        self, model: Any, batch: Batch, dropout_key: Key = None, label_smoothing: float = 0.0
    ) -> Loss:
        logits = self.logits(model, batch, dropout_key)
        return cross_entropy(logits, batch["targets"], batch["weights"], label_smoothing)

    def work(self, batch: Batch) -> Work:
        model = self.setup.model
        return Work(model, len(self.labels), (Pass(model.layers, batch["inputs"].shape[1]),))

    def attention(
        self, model: Any, mesh: Mesh, given: Any, decode: DecodeConfig
    ) -> list[attention_views.View]:
        """A pair is a tuple, or two texts with a tab between them."""
        parts = given if isinstance(given, tuple) else texts_of({0: given})[0].split("\t", 1)
        return encoder_views(self, model, self.tokenizer.encode_batch(parts))

    def predict_logits(
        self, model: Any, mesh: Mesh, items: Mapping[int, Sequence[str]]
    ) -> list[np.ndarray]:
        """The head's output at the first token of each text or pair."""
        return [logits[0] for logits in head_logits(model, mesh, self.framed(items))]

    @property
    def room(self) -> int:
        """The tokens of one text that fit the context."""
        return max(self.context - len(self.tokenizer.frame([])[0]), 1)

    def framed(self, items: Mapping[int, Sequence[str]]) -> list[Input]:
        """Each text or pair in its frame. The longer text gives way until they fit."""
        encoded = iter(self.tokenizer.encode_batch(t for item in items.values() for t in item))
        rows: list[Input] = []
        cut = []
        for number, item in items.items():
            parts = [next(encoded) for _ in item]
            room = max(self.context - len(self.tokenizer.frame(*[[]] * len(parts))[0]), len(parts))
            if sum(map(len, parts)) > room:
                cut.append(number + 1)
                for part in sorted(parts, key=len):
                    others = sum(len(other) for other in parts if other is not part)
                    del part[max(room - others, room // len(parts)) :]
            ids, types = self.tokenizer.frame(*parts)
            rows.append({"ids": ids, "types": types})
        if cut:
            message = "%d input(s), first number %d, are cut to model.context=%d tokens."
            log.warning(message, len(cut), cut[0], self.context)
        return rows


def encoder_views(
    task: Task, model: TextEncoder, texts: Sequence[list[int]]
) -> list[attention_views.View]:
    ids, types = task.tokenizer.frame(*texts)
    attention_views.check_length(len(ids), task.context)
    tokens = spell(task.tokenizer, ids)
    weights = attention_views.weights_of_one(
        model, [ids, np.ones_like(ids), types], TextEncoder.hidden
    )
    return attention_views.labelled(weights, encoder=(tokens, tokens))


def softmax(logits: np.ndarray) -> np.ndarray:
    powers = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return np.asarray(powers / powers.sum(axis=-1, keepdims=True))


def choose_labels(found: Iterable[str], known: Sequence[str]) -> list[str]:
    """The starting model's labels if the data uses those, by name or number, or else its own."""
    own = sorted(set(found), key=lambda name: (len(name) * name.isdecimal(), name))
    numbers = {_label_number(name, known) for name in own}
    by_name = not any(label_key(name).isdecimal() for name in own)
    fits = None not in numbers and (by_name or len(numbers) == len(known))
    return list(known) if fits else own


def label_numbers(names: Iterable[str], labels: Sequence[str]) -> dict[str, int]:
    numbers = {name: _label_number(name, labels) for name in set(names)}
    if unknown := sorted(name for name, number in numbers.items() if number is None):
        raise UserError(
            f"The data has the label {unknown[0]!r}, and the model's are "
            f"{printable(', '.join(labels))}. "
            "Use those, or their numbers from 0. If that is a header, name data.columns."
        )
    return {name: number or 0 for name, number in numbers.items()}


def _label_number(name: str, labels: Sequence[str]) -> int | None:
    if name in labels:
        return labels.index(name)
    name, keys = label_key(name), list(map(label_key, labels))
    if name in keys:
        return keys.index(name)
    # Among labels that are numbers themselves, a number is a name and never a place.
    is_place = name.isdecimal() and not any(map(str.isdecimal, keys))
    return int(name) if is_place and int(name) < len(labels) else None
