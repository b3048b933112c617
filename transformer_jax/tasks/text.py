"""What the tasks that learn to write text share: a tokenizer, a corpus and a loss."""

import abc
import json
import logging
import math
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import jax
import numpy as np

from transformer_jax.data import bpe, corpus, sources, synthetic
from transformer_jax.data.batches import Batches, BatchSize
from transformer_jax.data.config import DataConfig
from transformer_jax.data.corpus import Corpus
from transformer_jax.data.files import digest
from transformer_jax.data.tables import Record
from transformer_jax.data.tokenizer import Tokenizer
from transformer_jax.decoding.config import SpecialTokens
from transformer_jax.layers.attention import Vectors
from transformer_jax.layers.dropout import Key
from transformer_jax.models.text import check_ids
from transformer_jax.storage import Folder
from transformer_jax.tasks.base import Batch, Loss, Setup, Task, TrainingData
from transformer_jax.tasks.loss import token_loss

log = logging.getLogger(__name__)

HELD_OUT = "held-out.jsonl"


class TextTask(Task):
    fields: ClassVar[tuple[str, ...]]
    arrays: ClassVar[tuple[str, ...]]
    """The names in a batch."""

    def __init__(self, setup: Setup, tokenizer: Tokenizer, examples: int) -> None:
        super().__init__(setup)
        self.tokenizer: Tokenizer = tokenizer
        self.examples = examples
        self.context = setup.model.context
        unwanted = sorted(set(tokenizer.special.values()) - {tokenizer.end})
        self.special = SpecialTokens(tokenizer.start, (tokenizer.end,), tuple(unwanted))

    @classmethod
    def prepare(
        cls, setup: Setup, size: BatchSize, seed: int, saved: Folder | None
    ) -> tuple[Self, TrainingData]:
        if setup.data.test:  # A mistake in it should show now, and not after training.
            sources.open_shards(setup.data.test, setup.data, cls.fields)
        known = None if saved is None else Tokenizer.load(saved / "tokenizer.json")
        host = jax.process_index(), jax.process_count()
        text = corpus.prepare(setup.data, cls.fields, known, host)
        task = cls(setup, text.tokenizer, text.examples)
        batches = task.training_batches(text, size, seed)
        log.info(
            "%s tokens to train on, with a vocabulary of %s; %s example(s) to validate on.",
            *(f"{n:,}" for n in (text.train.total, text.tokenizer.size, len(text.valid))),
        )
        fingerprints = {
            "data.train": text.fingerprint,
            "data.valid": digest(text.valid),
            "data.tokenizer": digest(text.tokenizer.description),
        }
        return task, TrainingData(batches, text.valid, fingerprints)

    @classmethod
    def restore(cls, setup: Setup, folder: Folder) -> Self:
        tokenizer = Tokenizer.load(folder / "tokenizer.json")
        return cls(setup, tokenizer, folder.read_json("corpus.json")["examples"])

    @classmethod
    def sketch(cls, setup: Setup, size: BatchSize) -> tuple[Self, Batch]:
        if setup.data.tokenizer:
            tokenizer = Tokenizer.load(setup.data.tokenizer)
        else:
            usual = 400 if setup.data.units == "characters" else None
            alphabet = synthetic.alphabet(setup.data.vocabulary or usual)
            tokenizer = Tokenizer(bpe.describe(alphabet, [], prefix_space=False))
        shape = size.rows(setup.model.context), setup.model.context
        batch = {name: jax.ShapeDtypeStruct(shape, np.int32) for name in cls.arrays}
        return cls(setup, tokenizer, 0), batch | {"weights": jax.ShapeDtypeStruct(shape, "float32")}

    def files(self, data: TrainingData) -> dict[str, str]:
        files = {
            "tokenizer.json": self.tokenizer.description,
            "corpus.json": json.dumps({"examples": self.examples}),
        }
        if not self.setup.data.valid:
            rows = (dict(zip(self.fields, record, strict=True)) for record in data.valid)
            files[HELD_OUT] = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
        return files

    def read(self, spec: str, config: DataConfig) -> list[Record]:
        return sources.read_all(spec, config, self.fields)

    def loss(
        self, model: Any, batch: Batch, dropout_key: Key = None, label_smoothing: float = 0.0
    ) -> Loss:
        check_ids(batch["targets"], model.vocabulary)
        hidden = self.hidden(model, batch, dropout_key)
        targets, weights = batch["targets"], batch["weights"]
        return token_loss(model.logits, model.vocabulary, hidden, targets, weights, label_smoothing)

    @abc.abstractmethod
    def hidden(self, model: Any, batch: Batch, dropout_key: Key) -> Vectors:
        """The decoder's last vectors."""

    @abc.abstractmethod
    def training_batches(self, text: Corpus, size: BatchSize, seed: int) -> Batches: ...

    def without_end(self, ids: Sequence[int]) -> list[int]:
        return list(ids[:-1] if ids and ids[-1] in self.special.ends else ids)


def perplexity(loss: float) -> float:
    return math.exp(min(loss, 700))  # A little higher, and a float overflows.
