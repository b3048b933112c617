"""Models of text: a stem that turns ids into vectors, stacks, and a head that gives logits."""

from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from transformer_jax.errors import UserError
from transformer_jax.hardware.compute import DEFAULT, Compute
from transformer_jax.layers.attention.multi_head import Vectors
from transformer_jax.layers.block import gather_positions
from transformer_jax.layers.dropout import Key, dropout, split
from transformer_jax.layers.embedding import Embedding, OutputLayer
from transformer_jax.layers.linear import weight
from transformer_jax.layers.norms import NORMS
from transformer_jax.layers.positions import LearnedPositions, positions_in, sinusoidal_positions
from transformer_jax.models.config import ModelConfig
from transformer_jax.models.stack import Cache, SegmentIds, Stack, positions_of
from transformer_jax.utils.flax import nnx

Ids = Int[Array, "batch length"]
Logits = Float[Array, "batch length vocabulary"]
NextLogits = Float[Array, "batch vocabulary"]


def check_ids(ids: Array | np.ndarray, vocabulary: int) -> None:
    """Refuses ids out of range, where their values are known."""
    if isinstance(ids, jax.core.Tracer):
        return
    ids = np.asarray(ids)
    if (wrong := ids[(ids < 0) | (ids >= vocabulary)]).size:
        raise UserError(
            f"The id {wrong[0]} is out of range: this model's ids run from 0 to {vocabulary - 1}. "
            "Encode the text with the model's own tokenizer."
        )


class TextStem(nnx.Module):
    """Adds positions to token vectors, and in a pair, which text each belongs to."""

    def __init__(self, config: ModelConfig, *, rngs: nnx.Rngs) -> None:
        learned = config.positions == "learned"
        self.positions = (
            LearnedPositions(config.context, config.width, rngs=rngs) if learned else None
        )
        shape = config.token_types, config.width
        self.types = Embedding(*shape, zero=True, rngs=rngs) if config.token_types else None
        norm = NORMS[config.norm](config.width, config.norm_epsilon)
        self.norm = norm if config.embedding_norm else None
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
        if self.positions is not None:
            x += self.positions(positions)
        if "sinusoidal" in self.config.positions:
            x += sinusoidal_positions(positions, self.config.width)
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
        self.decoder = Stack(config, causal=True, cross=cross, compute=compute, rngs=rngs)
        self.config, self.vocabulary = config, vocabulary

    def output_layer(self, hidden: Float[Array, "*batch width"]) -> OutputLayer:
        if self.config.scale_logits:
            hidden *= self.config.width**-0.5
        table = self.embedding if self.output is None else self.output
        return table.as_output(hidden, self.output_bias)

    def logits(self, hidden: Float[Array, "*batch width"]) -> Float[Array, "*batch vocabulary"]:
        return self.output_layer(hidden).logits()

    def step(self, tokens: Int[Array, "batch"], cache: Cache) -> tuple[NextLogits, Cache]:
        """Feeds each row one token, and gives the logits of the next."""
        x = self._embed(self.decoder_stem, tokens[:, None], cache.position[:, None])
        hidden, cache = self.decoder.step(x, cache)
        return self.logits(hidden[:, 0]), cache

    def _prefill(
        self,
        ids: Ids,
        real: SegmentIds,
        room: int,
        encoded: Vectors | None = None,
        encoded_real: SegmentIds = None,
    ) -> tuple[NextLogits, Cache]:
        real = jnp.ones(ids.shape, jnp.int32) if real is None else (real != 0).astype(jnp.int32)
        x = self._embed(self.decoder_stem, ids, positions_in(real))
        hidden, cache = self.decoder.prefill(x, real, room, encoded, encoded_real)
        last = jnp.argmax(real * jnp.arange(ids.shape[1]), axis=1)
        return self.logits(gather_positions(hidden, last[:, None])[:, 0]), cache

    def _embed(self, stem: TextStem, ids: Ids, positions: Array, key: Key = None) -> Vectors:
        check_ids(ids, self.vocabulary)
        return stem(self.embedding(ids), positions, key)


class LanguageModel(Generator):
    """A decoder alone. Segments mark padding with 0, and number the examples packed in a row."""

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
        return self.decoder(x, segments, segment_lengths=segment_lengths, dropout_key=keys[1])

    def prefill(self, ids: Ids, real: SegmentIds, room: int) -> tuple[NextLogits, Cache]:
        """Reads prompts, padded on either side, and leaves room for more tokens."""
        return self._prefill(ids, real, room)


class EncoderDecoder(Generator):
    """The Transformer of 2017. Source and target share their token vectors."""

    has_encoder: ClassVar[bool] = True

    def __init__(
        self, config: ModelConfig, vocabulary: int, *, rngs: nnx.Rngs, compute: Compute = DEFAULT
    ) -> None:
        super().__init__(config, vocabulary, True, compute, rngs)
        self.encoder_stem = TextStem(config, rngs=rngs)
        self.encoder = Stack(config, compute=compute, rngs=rngs)

    def __call__(
        self,
        source: Ids,
        ids: Ids,
        source_segments: SegmentIds = None,
        segments: SegmentIds = None,
        *,
        dropout_key: Key = None,
    ) -> Logits:
        """`ids` is the decoder's input: the start token, then the target without its last token."""
        hidden = self.hidden(source, ids, source_segments, segments, dropout_key=dropout_key)
        return self.logits(hidden)

    def encode(
        self, source: Ids, segments: SegmentIds = None, *, dropout_key: Key = None
    ) -> Vectors:
        keys = split(dropout_key, 2)
        x = self._embed(self.encoder_stem, source, positions_of(source, segments), keys[0])
        return self.encoder(x, segments, dropout_key=keys[1])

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
        return self.decoder(x, segments, encoded, source_segments, dropout_key=keys[2])

    def prefill(
        self, source: Ids, real: SegmentIds, room: int, start: int
    ) -> tuple[NextLogits, Cache]:
        """Encodes sources, feeds the decoder its start token, and leaves room for more tokens."""
        ids = jnp.full((len(source), 1), start)
        return self._prefill(ids, None, room, self.encode(source, real), real)
