"""An encoder of text, and the heads that give it a task."""

import functools
from typing import Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from transformer_jax.errors import UserError
from transformer_jax.hardware.compute import DEFAULT, Compute
from transformer_jax.layers.attention.multi_head import Vectors
from transformer_jax.layers.block import OutputPositions
from transformer_jax.layers.dropout import Key, dropout, split
from transformer_jax.layers.embedding import Embedding, OutputLayer
from transformer_jax.layers.feed_forward import ACTIVATIONS
from transformer_jax.layers.linear import Linear, product, weight
from transformer_jax.layers.parameters import Role, add_role
from transformer_jax.layers.positions import or_one_segment, positions_in
from transformer_jax.models.block_parts import make_norm
from transformer_jax.models.config import ModelConfig
from transformer_jax.models.cost import Pass, Work
from transformer_jax.models.settings import UsedSettings, text_settings, uses
from transformer_jax.models.stack import SegmentIds, Stack, positions_of
from transformer_jax.models.text import Ids, TextStem, check_ids
from transformer_jax.utils.flax import nnx

HeadKind = Literal["classes", "tags", "spans", "words"]


class LabelHead(nnx.Module):
    """Logits for each label. A `pooled` head, as for whole texts, has a hidden layer first."""

    def __init__(
        self,
        config: ModelConfig,
        labels: int,
        pooled: bool,
        compute: Compute,
        rngs: nnx.Rngs,
        *,
        bias: bool = True,
        zero: bool = False,
    ) -> None:
        self.pool = _hidden_layer(config, compute, rngs) if pooled else None
        self.norm = make_norm(config, rngs) if pooled and config.pooler == "normed" else None
        # After a new hidden layer, a random start would send noise through the pretrained ones.
        # Without that layer, a start at zero would take long to tell rare labels from common ones.
        self.labels = Linear(
            config.width, labels, bias=bias, zero=pooled or zero, role=Role.MATRIX, rngs=rngs
        )
        self.config = config
        add_role(self.labels, Role.LABELS)

    def __call__(self, x: Float[Array, "*batch width"], key: Key) -> Float[Array, "*batch labels"]:
        if self.pool is not None and self.norm is not None:
            x = self.norm(ACTIVATIONS[self.config.activation](self.pool(x)))
        elif self.pool is not None:
            x = (jnp.tanh if self.config.pooler == "tanh" else jax.nn.relu)(self.pool(x))
        return self.labels(dropout(x, self.config.dropout, key))


def _hidden_layer(config: ModelConfig, compute: Compute, rngs: nnx.Rngs) -> Linear:
    shape = config.width, config.width
    return Linear(*shape, bias=config.pooler_bias, role=Role.MATRIX, compute=compute, rngs=rngs)


class WordHead(nnx.Module):
    """BERT's masked language modelling head, with logits for each token of the vocabulary."""

    def __init__(
        self, config: ModelConfig, vocabulary: int, compute: Compute, rngs: nnx.Rngs
    ) -> None:
        self.transform = _hidden_layer(config, compute, rngs)
        self.norm = make_norm(config, rngs)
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

    With `config.backbone`, the body is that of a language model or of an encoder-decoder.

    Args:
        head: `classes` gives logits for each text, `tags` and `spans` for each token, and `words`
            gives each token logits over the vocabulary.
        labels: The number of classes or tags.

    Example:
        logits = tj.TextEncoder(shape, 100, "classes", labels=3, rngs=rngs)(ids)  # [2, 3]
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
        has_encoder, has_decoder = "encoder" in config.backbone, "decoder" in config.backbone
        if has_decoder and head == "words":
            raise UserError(f"model.backbone={config.backbone} cannot see the text after a gap.")
        stack = functools.partial(Stack, config, vocabulary=vocabulary, compute=compute, rngs=rngs)
        if has_encoder:
            self.encoder_stem, self.encoder = TextStem(config, rngs=rngs), stack()
        if has_decoder:
            self.decoder_stem = TextStem(config, rngs=rngs)
            self.decoder = stack(causal=True, cross=has_encoder)
        # Each kind has weights of its own name, so that none is ever loaded into another.
        self.head: nnx.Dict = nnx.Dict()
        if head == "words":
            self.head[head] = WordHead(config, vocabulary, compute, rngs)
        elif head == "classes" and not has_encoder:
            # A language model's last vectors can be so large that random logits would be too.
            self.head[head] = LabelHead(config, labels, False, compute, rngs, bias=False, zero=True)
        elif head is not None:
            pooled = config.pooler == "normed" or head == "classes"
            self.head[head] = LabelHead(config, labels, pooled, compute, rngs)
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
        """Logits for each text or for each token. Without a head, each token's vector.

        Args:
            types: Which text of a pair each token belongs to, as 0 or 1.
        """
        keys = split(dropout_key, 2)
        if self.kind != "classes":
            return self.logits(self.hidden(ids, segments, types, dropout_key=keys[0]), keys[1])
        segments = or_one_segment(segments, ids.shape)
        first = jnp.take_along_axis(segments, jnp.argmax(segments != 0, axis=1)[:, None], axis=1)
        vectors = self.pooled(ids, segments, types, first, dropout_key=keys[0])
        return self.logits(vectors[:, 0], keys[1])

    @property
    def pooling(self) -> str:
        """Which vector of a text the head `classes` reads: `first`, `last` or their `mean`."""
        return "last" if "decoder" in self.config.backbone else self.config.classifier_pooling

    def pooled(
        self,
        ids: Ids,
        segments: Ids,
        types: Ids | None,
        texts: Int[Array, "#batch texts"],
        *,
        pooling: str | None = None,
        dropout_key: Key = None,
    ) -> Float[Array, "batch texts width"]:
        """One vector for each text, given by its segment id. By default, as the head pools."""
        inside, pooling = segments[:, None] == texts[..., None], pooling or self.pooling
        hidden = functools.partial(self.hidden, ids, segments, types, dropout_key=dropout_key)
        if pooling == "mean":
            shares = inside / jnp.maximum(inside.sum(axis=2, keepdims=True), 1)
            return product("btl,blw->btw", shares, hidden())
        order = jnp.arange(1, ids.shape[1] + 1) if pooling == "last" else 1
        return hidden(wanted=jnp.argmax(inside * order, axis=2))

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
        keys, positions, encoded = split(dropout_key, 4), positions_of(ids, segments), None
        if "encoder" in self.config.backbone:
            x = self.embedding(ids)
            if self.config.blanked_token is not None:
                x *= _token_dropout_scale(ids != self.config.blanked_token, segments)[..., None]
            x = self.encoder_stem(x, positions, keys[0], types)
            if self.config.backbone == "encoder":
                return self.encoder(x, segments, ids=ids, wanted=wanted, dropout_key=keys[1])
            encoded = self.encoder(x, segments, ids=ids, dropout_key=keys[1])
            ids = _last_token_first(ids, segments)
        x = self.decoder_stem(self.embedding(ids), positions, keys[2], types)
        return self.decoder(
            x, segments, encoded, segments, ids=ids, wanted=wanted, dropout_key=keys[3]
        )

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
            text_settings(config)
            | uses("backbone blanked_token contact_head", options="max_context train_length")
            | uses("decoder_layers", when=config.backbone == "encoder-decoder")
            # Each of these is for some kinds of head.
            | uses(options="pooler pooler_bias classifier_pooling pooling unit_embeddings")
        )

    @staticmethod
    def work(config: ModelConfig, outputs: int, length: int) -> Work:
        passes = Pass(config.layers, length), Pass(config.num_decoder_layers, length, length)
        return Work(config, outputs, passes[: 2 if config.backbone == "encoder-decoder" else 1])


def _last_token_first(ids: Ids, segments: SegmentIds) -> Ids:
    """Each text moved one to the right, behind its end token, as BART's decoder reads it."""
    segments = or_one_segment(segments, ids.shape)
    index, remaining = jnp.arange(ids.shape[1]), positions_in(segments[:, ::-1])[:, ::-1]
    origins = jnp.where(positions_in(segments) == 0, index + remaining, index - 1)
    return jnp.take_along_axis(jnp.asarray(ids), origins, axis=1)


def _token_dropout_scale(kept: Array, segments: SegmentIds) -> Float[Array, "batch length"]:
    """ESM-2's scale for each token: 0 if masked, and else as if 12% of its text were masked."""
    segments = or_one_segment(segments, kept.shape)
    same = segments[:, :, None] == segments[:, None]
    return 0.88 * kept * same.sum(axis=2) / jnp.maximum((same & kept[:, None]).sum(axis=2), 1)
