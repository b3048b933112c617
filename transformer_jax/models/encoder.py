"""An encoder of text, and the heads that give it a task."""

from typing import Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from transformer_jax.hardware.compute import DEFAULT, Compute
from transformer_jax.layers.attention.multi_head import Vectors
from transformer_jax.layers.block import Wanted, gather_positions
from transformer_jax.layers.dropout import Key, dropout, split
from transformer_jax.layers.embedding import Embedding, OutputLayer
from transformer_jax.layers.feed_forward import ACTIVATIONS
from transformer_jax.layers.linear import Linear, weight
from transformer_jax.layers.norms import NORMS
from transformer_jax.models.config import ModelConfig
from transformer_jax.models.stack import SegmentIds, Stack, positions_of
from transformer_jax.models.text import Ids, TextStem, check_ids
from transformer_jax.utils.flax import nnx

HeadKind = Literal["classes", "tags", "spans", "words"]


class LabelHead(nnx.Module):
    """A score for each label, after a hidden layer if it is pooled."""

    def __init__(
        self, config: ModelConfig, labels: int, pooled: bool, compute: Compute, rngs: nnx.Rngs
    ) -> None:
        width = config.width
        self.pool = Linear(width, width, compute=compute, rngs=rngs) if pooled else None
        # After a new hidden layer, a random start would send noise through the pretrained ones.
        # Without that layer, a start at zero would take long to tell rare labels from common ones.
        self.labels = Linear(width, labels, zero=pooled, rngs=rngs)
        self.config = config

    def __call__(self, x: Float[Array, "*batch width"], key: Key) -> Float[Array, "*batch labels"]:
        if self.pool is not None:
            x = (jnp.tanh if self.config.pooler == "tanh" else jax.nn.relu)(self.pool(x))
        return self.labels(dropout(x, self.config.dropout, key))


class WordHead(nnx.Module):
    """A score for each token of the vocabulary, as in BERT."""

    def __init__(
        self, config: ModelConfig, vocabulary: int, compute: Compute, rngs: nnx.Rngs
    ) -> None:
        self.transform = Linear(config.width, config.width, compute=compute, rngs=rngs)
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
    """Its head scores `classes` of a text, or for each token `tags`, `spans` or `words`."""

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
        self.encoder = Stack(config, compute=compute, rngs=rngs)
        # Each kind has weights of its own name, so that none is ever loaded into another.
        self.head: nnx.Dict = nnx.Dict()
        if head == "words":
            self.head[head] = WordHead(config, vocabulary, compute, rngs)
        elif head is not None:
            self.head[head] = LabelHead(config, labels, head == "classes", compute, rngs)
        maps = config.layers * config.heads
        self.contacts = Linear(maps, 1, rngs=rngs) if config.contact_head else None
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
        wanted: Wanted = None,
        dropout_key: Key = None,
    ) -> Vectors:
        check_ids(ids, self.vocabulary)
        keys = split(dropout_key, 2)
        x = self.embedding(ids)
        if self.config.blanked_token is not None:
            x *= _making_up(ids != self.config.blanked_token, segments)[..., None]
        x = self.encoder_stem(x, positions_of(ids, segments), keys[0], types)
        return self.encoder(x, segments, wanted=wanted, dropout_key=keys[1])

    def logits(self, hidden: Float[Array, "*batch width"], dropout_key: Key = None) -> Array:
        if self.kind is None:
            return hidden
        if self.kind == "words":
            return self.output_layer(hidden).logits()
        return self.head[self.kind](hidden, dropout_key)

    def output_layer(self, hidden: Float[Array, "*batch width"]) -> OutputLayer:
        """Of a model whose head scores words."""
        return self.head["words"](hidden, self.embedding)  # type: ignore[no-any-return]


def _making_up(kept: Array, segments: SegmentIds) -> Float[Array, "batch length"]:
    """Each kept token's factor, such that its text weighs as if the usual 12% were blanked."""
    segments = jnp.ones(kept.shape) if segments is None else segments
    same = segments[:, :, None] == segments[:, None]
    return 0.88 * kept * same.sum(axis=2) / jnp.maximum((same & kept[:, None]).sum(axis=2), 1)


def first_vectors(hidden: Vectors, segments: SegmentIds) -> Float[Array, "batch width"]:
    """The vector of each row's first real token."""
    if segments is None:
        return hidden[:, 0]
    first = jnp.argmax(segments != 0, axis=1)
    return gather_positions(hidden, first[:, None])[:, 0]
