"""An encoder of text, and the heads that give it a task."""

from typing import Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from transformer_jax.hardware.compute import DEFAULT, Compute
from transformer_jax.layers.attention.multi_head import Vectors
from transformer_jax.layers.block import OutputPositions, gather_positions
from transformer_jax.layers.dropout import Key, dropout, split
from transformer_jax.layers.embedding import Embedding, OutputLayer
from transformer_jax.layers.feed_forward import ACTIVATIONS
from transformer_jax.layers.linear import Linear, weight
from transformer_jax.layers.norms import NORMS
from transformer_jax.layers.parameters import Role, add_role
from transformer_jax.models.config import ModelConfig
from transformer_jax.models.cost import Pass, Work
from transformer_jax.models.settings import TEXT_STEM, UsedSettings, stack_settings, uses
from transformer_jax.models.stack import SegmentIds, Stack, positions_of
from transformer_jax.models.text import Ids, TextStem, check_ids
from transformer_jax.utils.flax import nnx

HeadKind = Literal["classes", "tags", "spans", "words"]


class LabelHead(nnx.Module):
    """Logits for each label. A `pooled` head, for whole texts, has a hidden layer first."""

    def __init__(
        self, config: ModelConfig, labels: int, pooled: bool, compute: Compute, rngs: nnx.Rngs
    ) -> None:
        width = config.width
        self.pool = (
            Linear(width, width, role=Role.MATRIX, compute=compute, rngs=rngs) if pooled else None
        )
        # After a new hidden layer, a random start would send noise through the pretrained ones.
        # Without that layer, a start at zero would take long to tell rare labels from common ones.
        self.labels = Linear(width, labels, zero=pooled, role=Role.MATRIX, rngs=rngs)
        self.config = config
        add_role(self.labels, Role.LABELS)

    def __call__(self, x: Float[Array, "*batch width"], key: Key) -> Float[Array, "*batch labels"]:
        if self.pool is not None:
            x = (jnp.tanh if self.config.pooler == "tanh" else jax.nn.relu)(self.pool(x))
        return self.labels(dropout(x, self.config.dropout, key))


class WordHead(nnx.Module):
    """BERT's masked language modelling head, with logits for each token of the vocabulary."""

    def __init__(
        self, config: ModelConfig, vocabulary: int, compute: Compute, rngs: nnx.Rngs
    ) -> None:
        self.transform = Linear(
            config.width, config.width, role=Role.MATRIX, compute=compute, rngs=rngs
        )
        self.norm = NORMS[config.norm](config.width, config.norm_epsilon)
        tied = config.tie_embeddings
        self.output = (
            None if tied else Embedding(vocabulary, config.width, compute=compute, rngs=rngs)
        )
        self.bias = weight(jnp.zeros(vocabulary), ("vocabulary",))
        self.activation = config.activation

    def __call__(self, x: Float[Array, "*batch width"], tied: Embedding) -> OutputLayer:
        x = self.norm(ACTIVATIONS[self.activation](self.transform(x)))
        return (tied if self.output is None else self.output).as_output(x, self.bias)


class TextEncoder(nnx.Module):
    """An encoder of text, such as BERT, with an optional head.

    The head `classes` gives `labels` logits for each text. `tags` and `spans` give them for each
    token, and `words` gives each token logits over the vocabulary.
    """

    def __init__(
        self,
        config: ModelConfig,
        vocabulary: int,
        head: HeadKind | None = None,
        labels: int = 2,
        *,
        rngs: nnx.Rngs,
        compute: Compute = DEFAULT,
    ) -> None:
        self.embedding = Embedding(vocabulary, config.width, compute=compute, rngs=rngs)
        self.encoder_stem = TextStem(config, rngs=rngs)
        self.encoder = Stack(config, vocabulary=vocabulary, compute=compute, rngs=rngs)
        # Each kind has weights of its own name, so that none is ever loaded into another.
        self.head: nnx.Dict = nnx.Dict()
        if head == "words":
            self.head[head] = WordHead(config, vocabulary, compute, rngs)
        elif head is not None:
            self.head[head] = LabelHead(config, labels, head == "classes", compute, rngs)
        maps = config.layers * config.heads
        self.contacts = (
            Linear(maps, 1, role=Role.MATRIX, rngs=rngs) if config.contact_head else None
        )
        self.config, self.vocabulary, self.kind = config, vocabulary, head

    def __call__(
        self,
        ids: Ids,
        segments: SegmentIds = None,
        types: Ids | None = None,
        *,
        dropout_key: Key = None,
    ) -> Array:
        """Logits for each text or for each token. Without a head, each token's vector."""
        keys = split(dropout_key, 2)
        hidden = self.hidden(ids, segments, types, dropout_key=keys[0])
        if self.kind == "classes":
            hidden = first_vectors(hidden, segments)
        return self.logits(hidden, keys[1])

    def hidden(
        self,
        ids: Ids,
        segments: SegmentIds = None,
        types: Ids | None = None,
        *,
        wanted: OutputPositions = None,
        dropout_key: Key = None,
    ) -> Vectors:
        check_ids(ids, self.vocabulary)
        keys = split(dropout_key, 2)
        x = self.embedding(ids)
        if self.config.blanked_token is not None:
            x *= _token_dropout_scale(ids != self.config.blanked_token, segments)[..., None]
        x = self.encoder_stem(x, positions_of(ids, segments), keys[0], types)
        return self.encoder(x, segments, ids=ids, wanted=wanted, dropout_key=keys[1])

    def logits(self, hidden: Float[Array, "*batch width"], dropout_key: Key = None) -> Array:
        if self.kind is None:
            return hidden
        if self.kind == "words":
            return self.output_layer(hidden).logits()
        return self.head[self.kind](hidden, dropout_key)

    def output_layer(self, hidden: Float[Array, "*batch width"]) -> OutputLayer:
        """The operands of the logits. The model must have the head `words`."""
        return self.head["words"](hidden, self.embedding)  # type: ignore[no-any-return]

    @staticmethod
    def settings(config: ModelConfig) -> UsedSettings:
        return (
            stack_settings(config)
            | TEXT_STEM
            | uses("blanked_token contact_head", options="max_context train_length")
            | uses(options="pooler pooling unit_embeddings")  # Each is for one kind of head.
        )

    @staticmethod
    def work(config: ModelConfig, outputs: int, length: int) -> Work:
        return Work(config, outputs, (Pass(config.layers, length),))


def _token_dropout_scale(kept: Array, segments: SegmentIds) -> Float[Array, "batch length"]:
    """ESM-2's scale for each token: 0 if masked, and else as if 12% of its text were masked."""
    segments = jnp.ones(kept.shape) if segments is None else segments
    same = segments[:, :, None] == segments[:, None]
    return 0.88 * kept * same.sum(axis=2) / jnp.maximum((same & kept[:, None]).sum(axis=2), 1)


def first_vectors(hidden: Vectors, segments: SegmentIds) -> Float[Array, "batch width"]:
    """The vector of each row's first real token."""
    if segments is None:
        return hidden[:, 0]
    first = jnp.argmax(segments != 0, axis=1)
    return gather_positions(hidden, first[:, None])[:, 0]
