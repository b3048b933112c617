"""Models of text: a stem that turns ids into vectors, stacks, and a head that gives logits."""

from typing import ClassVar, Protocol, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from transformer_jax.errors import UserError
from transformer_jax.hardware.compute import DEFAULT, Compute
from transformer_jax.layers.attention.kv_cache import Cache, Source
from transformer_jax.layers.attention.multi_head import Vectors
from transformer_jax.layers.dropout import Key, dropout, split
from transformer_jax.layers.embedding import Embedding, OutputLayer
from transformer_jax.layers.linear import weight
from transformer_jax.layers.parameters import Role
from transformer_jax.layers.positions import LearnedPositions, sinusoids_of_rows
from transformer_jax.models.block_parts import make_norm
from transformer_jax.models.config import ModelConfig
from transformer_jax.models.cost import Pass, Work
from transformer_jax.models.settings import GENERATOR, UsedSettings, text_settings, uses
from transformer_jax.models.stack import SegmentIds, Stack, positions_of
from transformer_jax.utils.flax import nnx

Ids = Int[Array, "batch length"]
Logits = Float[Array, "batch length vocabulary"]


class Decodable(Protocol):
    """What generating and scoring need of a model. Every one of them has one way to read tokens."""

    @property
    def config(self) -> ModelConfig: ...

    @property
    def vocabulary(self) -> int: ...

    @property
    def has_encoder(self) -> bool:
        """Whether it is also an `Encoding`."""

    def empty_cache(self, slots: int, beams: int, capacity: int) -> Cache: ...

    def extend(self, ids: Ids, counts: Int[Array, "slots"], cache: Cache) -> tuple[Vectors, Cache]:
        """Reads the first `counts` ids of each row, or under beam search, one id for each beam."""

    def logits(self, hidden: Float[Array, "*batch width"]) -> Float[Array, "*batch vocabulary"]: ...


class Encoding(Protocol):
    def read_source(self, source: Array, mask: Array) -> tuple[Source, ...]:
        """A cache's `sources`, for ids or vectors whose `mask` is False at padding."""


def read_source(model: Decodable, source: Array, mask: Array) -> tuple[Source, ...]:
    return cast(Encoding, model).read_source(source, mask) if model.has_encoder else ()


def check_ids(ids: Array | np.ndarray, vocabulary: int) -> None:
    """Refuses ids out of range, unless they are being traced."""
    if isinstance(ids, jax.core.Tracer):
        return
    ids = np.asarray(ids)
    if (invalid := ids[(ids < 0) | (ids >= vocabulary)]).size:
        raise UserError(
            f"The id {invalid[0]} is out of range: this model's ids run from 0 to "
            f"{vocabulary - 1}. Encode the text with the model's own tokenizer."
        )


class TextStem(nnx.Module):
    """Adds position and token type embeddings to the token embeddings."""

    def __init__(self, config: ModelConfig, *, rngs: nnx.Rngs) -> None:
        learned = config.positions == "learned"
        self.positions = (
            LearnedPositions(config.context, config.width, rngs=rngs) if learned else None
        )
        shape = config.token_types, config.width
        types = Embedding(*shape, zero=True, role=Role.MATRIX, rngs=rngs) if shape[0] else None
        self.types = types
        self.norm = make_norm(config, rngs) if config.embedding_norm else None
        self.config = config

    def __call__(
        self,
        x: Vectors,
        positions: Int[Array, "#batch length"],
        dropout_key: Key = None,
        types: Ids | None = None,
    ) -> Vectors:
        if self.config.scale_embeddings:
            x *= self.config.width**0.5
        if self.config.embedding_multiplier != 1:
            x *= self.config.embedding_multiplier
        if self.positions is not None:
            x += self.positions(positions)
        if "sinusoidal" in self.config.positions:
            x += sinusoids_of_rows(positions, self.config.width, self.config.sinusoids)
        if self.types is not None:
            single = types is None or self.config.token_types == 1
            x += self.types(jnp.zeros(x.shape[:2], jnp.int32) if single else jnp.asarray(types))
        if self.norm is not None:
            x = self.norm(x)
        return dropout(x, self.config.dropout, dropout_key)


class Generator(nnx.Module):
    """What the models that write text share: token vectors, a decoder and an output layer."""

    def __init__(
        self, config: ModelConfig, vocabulary: int, cross: bool, compute: Compute, rngs: nnx.Rngs
    ) -> None:
        shape = vocabulary, config.width
        self.embedding = Embedding(*shape, compute=compute, rngs=rngs)
        self.output = (
            None
            if config.tie_embeddings
            else Embedding(*shape, zero=config.zero_outputs, compute=compute, rngs=rngs)
        )
        self.output_bias = (
            weight(jnp.zeros(vocabulary), ("vocabulary",)) if config.output_bias else None
        )
        self.decoder_stem = TextStem(config, rngs=rngs)
        self.decoder = Stack(
            config, causal=True, cross=cross, vocabulary=vocabulary, compute=compute, rngs=rngs
        )
        self.config, self.vocabulary = config, vocabulary

    def output_layer(self, hidden: Float[Array, "*batch width"]) -> OutputLayer:
        if self.config.scale_logits:
            hidden *= self.config.width**-0.5
        if self.config.logit_divisor != 1:
            hidden /= self.config.logit_divisor
        table = self.embedding if self.output is None else self.output
        return table.as_output(hidden, self.output_bias)._replace(cap=self.config.logit_cap)

    def logits(self, hidden: Float[Array, "*batch width"]) -> Float[Array, "*batch vocabulary"]:
        return self.output_layer(hidden).logits()

    def empty_cache(self, slots: int, beams: int, capacity: int) -> Cache:
        return self.decoder.empty_cache(slots, beams, capacity)

    def extend(self, ids: Ids, counts: Int[Array, "slots"], cache: Cache) -> tuple[Vectors, Cache]:
        new_tokens, cache = cache.advance(ids.shape[1], counts)
        flat = ids.reshape(-1, 1), new_tokens.positions.reshape(-1, 1)
        x = self._embed(self.decoder_stem, *flat).reshape(*ids.shape, -1)
        return self.decoder.extend(x, new_tokens, cache, ids)

    def _embed(self, stem: TextStem, ids: Ids, positions: Array, key: Key = None) -> Vectors:
        check_ids(ids, self.vocabulary)
        return stem(self.embedding(ids), positions, key)


class LanguageModel(Generator):
    """A decoder-only model, which gives each position the logits of the next token.

    Example:
        logits = tj.LanguageModel(shape, 100, rngs=rngs)(ids)  # [2, 5, 100]
    """

    has_encoder: ClassVar[bool] = False

    def __init__(
        self, config: ModelConfig, vocabulary: int, *, rngs: nnx.Rngs, compute: Compute = DEFAULT
    ) -> None:
        super().__init__(config, vocabulary, False, compute, rngs)

    def __call__(self, ids: Ids, segments: SegmentIds = None, *, dropout_key: Key = None) -> Logits:
        return self.logits(self.hidden(ids, segments, dropout_key=dropout_key))

    def hidden(
        self,
        ids: Ids,
        segments: SegmentIds = None,
        *,
        segment_lengths: Int[Array, "batch documents"] | None = None,
        dropout_key: Key = None,
    ) -> Vectors:
        keys = split(dropout_key, 2)
        x = self._embed(self.decoder_stem, ids, positions_of(ids, segments), keys[0])
        return self.decoder(
            x, segments, ids=ids, segment_lengths=segment_lengths, dropout_key=keys[1]
        )

    @staticmethod
    def settings(config: ModelConfig) -> UsedSettings:
        return (
            text_settings(config) | GENERATOR | uses(options="size r_drop max_context train_length")
        )

    @staticmethod
    def work(config: ModelConfig, outputs: int, length: int, documents: int = 0) -> Work:
        return Work(config, outputs, (Pass(config.layers, length),), documents=documents)


class EncoderDecoder(Generator):
    """The Transformer of 2017. Source and target share their token vectors.

    Example:
        logits = tj.EncoderDecoder(shape, 100, rngs=rngs)(ids, ids)  # [2, 5, 100]
    """

    has_encoder: ClassVar[bool] = True

    def __init__(
        self, config: ModelConfig, vocabulary: int, *, rngs: nnx.Rngs, compute: Compute = DEFAULT
    ) -> None:
        super().__init__(config, vocabulary, True, compute, rngs)
        self.encoder_stem = TextStem(config, rngs=rngs)
        self.encoder = Stack(config, vocabulary=vocabulary, compute=compute, rngs=rngs)

    def __call__(
        self,
        source: Ids,
        ids: Ids,
        source_segments: SegmentIds = None,
        segments: SegmentIds = None,
        *,
        dropout_key: Key = None,
    ) -> Logits:
        """Returns the logits of each next token of the target.

        Args:
            ids: The decoder's input: the start token, then the target without its last token.
        """
        hidden = self.hidden(source, ids, source_segments, segments, dropout_key=dropout_key)
        return self.logits(hidden)

    def encode(
        self, source: Ids, segments: SegmentIds = None, *, dropout_key: Key = None
    ) -> Vectors:
        keys = split(dropout_key, 2)
        x = self._embed(self.encoder_stem, source, positions_of(source, segments), keys[0])
        return self.encoder(x, segments, ids=source, dropout_key=keys[1])

    def hidden(
        self,
        source: Ids,
        ids: Ids,
        source_segments: SegmentIds = None,
        segments: SegmentIds = None,
        *,
        dropout_key: Key = None,
    ) -> Vectors:
        keys = split(dropout_key, 3)
        encoded = self.encode(source, source_segments, dropout_key=keys[0])
        x = self._embed(self.decoder_stem, ids, positions_of(ids, segments), keys[1])
        return self.decoder(x, segments, encoded, source_segments, ids=ids, dropout_key=keys[2])

    def read_source(self, source: Ids, mask: Bool[Array, "slots length"]) -> tuple[Source, ...]:
        return (self.decoder.project_source(self.encode(source, mask.astype(jnp.int32)), mask),)

    @staticmethod
    def settings(config: ModelConfig) -> UsedSettings:
        translator = uses("decoder_layers recurrent", options="size r_drop max_context")
        return text_settings(config) | GENERATOR | translator

    @staticmethod
    def work(config: ModelConfig, outputs: int, source: int, target: int) -> Work:
        passes = Pass(config.layers, source), Pass(config.num_decoder_layers, target, source)
        return Work(config, outputs, passes)
