"""The recurrent encoder-decoder, without attention, with Bahdanau's, and with Luong's."""

import dataclasses
import functools
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from transformer_jax.hardware.compute import DEFAULT, Compute
from transformer_jax.layers.attention import probe
from transformer_jax.layers.attention.alignment import BahdanauAttention, LuongAttention
from transformer_jax.layers.attention.kv_cache import BeamState, Cache, KeysValues, Source
from transformer_jax.layers.attention.multi_head import Vectors
from transformer_jax.layers.dropout import Key, dropout, split
from transformer_jax.layers.embedding import Embedding, OutputLayer
from transformer_jax.layers.linear import Linear
from transformer_jax.layers.positions import or_one_segment, positions_in
from transformer_jax.layers.recurrent import GATES, Cell, State
from transformer_jax.models.config import ModelConfig
from transformer_jax.models.cost import Pass, RecurrentWork, Work
from transformer_jax.models.settings import EVERY_MODEL, TOKENS, UsedSettings, uses
from transformer_jax.models.stack import SegmentIds
from transformer_jax.models.text import Ids, Logits, check_ids
from transformer_jax.utils.flax import nnx

Vector = Float[Array, "rows width"]


class Encoded(NamedTuple):
    """What a decoder's step reads. The beams of one source share a row of it."""

    encoded: Vectors
    keys: Vectors
    allowed: Bool[Array, "batch 1 length"]


class Carry(NamedTuple):
    states: list[State]
    fed: Vector
    """Luong's last attentional state. Without attention, the one fixed context vector."""


class RecurrentEncoder(nnx.Module):
    """Each layer reads forwards with half of the width, and backwards with the other half."""

    def __init__(self, config: ModelConfig, compute: Compute, rngs: nnx.Rngs) -> None:
        assert config.recurrent is not None
        sizes = config.recurrent, config.width, config.width // 2
        cell = functools.partial(Cell, *sizes, compute=compute, rngs=rngs)
        self.blocks = nnx.List(
            [nnx.Dict(forwards=cell(), backwards=cell()) for _ in range(config.layers)]
        )
        self.dropout = config.dropout

    def __call__(self, x: Vectors, segments: Ids, dropout_key: Key = None) -> Vectors:
        first, last = _edges(segments)
        for block, key in zip(self.blocks, split(dropout_key, len(self.blocks)), strict=True):
            x = dropout(x, self.dropout, key)
            halves = block.forwards.run(x, first), block.backwards.run(x, last, reverse=True)
            x = jnp.concatenate(halves, axis=-1)
        return x


class DecoderStep(nnx.Module):
    """One token's way through the decoder, to the attentional state tanh(W [c; s])."""

    def __init__(self, config: ModelConfig, compute: Compute, rngs: nnx.Rngs) -> None:
        assert config.recurrent is not None
        width, layers = config.width, config.num_decoder_layers
        options: dict[str, Any] = {"compute": compute, "rngs": rngs}
        linear = functools.partial(Linear, axes=("embed", None), compute=compute, rngs=rngs)
        self.cells = nnx.List(
            [Cell(config.recurrent, width, width, **options) for _ in range(layers)]
        )
        self.start = linear(width, layers * width)
        self.feed = linear(width, GATES[config.recurrent] * width, bias=False)
        self.combine = linear(2 * width, width, bias=False)
        self.cross_attention: LuongAttention | None = nnx.data(None)
        if config.alignment == "bahdanau":
            self.cross_attention = BahdanauAttention(width, **options)
        elif config.alignment != "none":
            self.cross_attention = LuongAttention(width, config.alignment, **options)
        self.luong = config.alignment not in ("none", "bahdanau")

    def begin(self, summary: Vector) -> Carry:
        hidden = jnp.split(jnp.tanh(self.start(summary)), len(self.cells), axis=-1)
        states = [cell.start(h) for cell, h in zip(self.cells, hidden, strict=True)]
        return Carry(states, jnp.zeros_like(summary) if self.luong else summary)

    def __call__(
        self, carry: Carry, token: Float[Array, "rows gates"], source: Encoded
    ) -> tuple[Carry, tuple[Vector, Array | None]]:
        """`token` has passed the first cell's input layer. Gives the output and the weights too."""
        if self.luong:  # The cell first, fed the last output; its new state then chooses.
            states = self._advance(carry.states, token + self.feed(carry.fed))
            context, weights = self._read(states[-1][:, 0], source, carry.fed)
        else:  # The previous state chooses, and the context goes into the cell.
            context, weights = self._read(carry.states[-1][:, 0], source, carry.fed)
            states = self._advance(carry.states, token + self.feed(context))
        joined = jnp.concatenate([context, states[-1][:, 0]], axis=-1)
        output = jnp.tanh(self.combine(joined).astype(jnp.float32))
        return Carry(states, output if self.luong else carry.fed), (output, weights)

    def _advance(self, states: list[State], projected: Array) -> list[State]:
        new = [self.cells[0](states[0], projected)]
        for cell, state in zip(self.cells[1:], states[1:], strict=True):
            new.append(cell(state, cell.input(new[-1][:, 0])))
        return new

    def _read(self, state: Vector, source: Encoded, fixed: Vector) -> tuple[Vector, Array | None]:
        if self.cross_attention is None:
            return fixed, None
        queries = state.reshape(len(source.keys), -1, state.shape[-1])
        context, weights = self.cross_attention.read(
            queries, source.keys, source.encoded, source.allowed
        )
        return context.reshape(state.shape), weights

    def keys(self, encoded: Vectors) -> Vectors:
        return encoded if self.cross_attention is None else self.cross_attention.keys(encoded)


class RecurrentEncoderDecoder(nnx.Module):
    """A translator of GRU or LSTM cells, with the same interface as `EncoderDecoder`.

    Example:
        cells = tj.ModelConfig(layers=1, width=32, recurrent="gru", alignment="bahdanau")
        logits = tj.RecurrentEncoderDecoder(cells, 100, rngs=rngs)(ids, ids)  # [2, 5, 100]
    """

    has_encoder: ClassVar[bool] = True

    def __init__(
        self, config: ModelConfig, vocabulary: int, *, rngs: nnx.Rngs, compute: Compute = DEFAULT
    ) -> None:
        table = functools.partial(Embedding, vocabulary, config.width, compute=compute, rngs=rngs)
        self.embedding = table()
        self.output = None if config.tie_embeddings else table()
        self.encoder = RecurrentEncoder(config, compute, rngs)
        # Saved runs have the decoder's weights under `decoder.blocks`.
        self.decoder = nnx.Dict(blocks=DecoderStep(config, compute, rngs))
        self.config, self.vocabulary = config, vocabulary

    def __call__(
        self,
        source: Ids,
        ids: Ids,
        source_segments: SegmentIds = None,
        segments: SegmentIds = None,
        *,
        dropout_key: Key = None,
    ) -> Logits:
        hidden = self.hidden(source, ids, source_segments, segments, dropout_key=dropout_key)
        return self.logits(hidden)

    def hidden(
        self,
        source: Ids,
        ids: Ids,
        source_segments: SegmentIds = None,
        segments: SegmentIds = None,
        *,
        dropout_key: Key = None,
    ) -> Vectors:
        decoder, keys, rate = self.decoder.blocks, split(dropout_key, 3), self.config.dropout
        source_segments = or_one_segment(source_segments, source.shape)
        segments = or_one_segment(segments, ids.shape)
        encoded = self.encoder(self._embed(source), source_segments, keys[0])
        allowed = segments[:, :, None] == source_segments[:, None]
        summaries = _summaries(encoded, source_segments, allowed).swapaxes(0, 1)
        starts = decoder.begin(summaries.reshape(-1, self.config.width))
        starts = jax.tree.map(lambda x: x.reshape(*summaries.shape[:2], *x.shape[1:]), starts)
        tokens = decoder.cells[0].input(dropout(self._embed(ids.T), rate, keys[1]))
        projected = decoder.keys(encoded)

        def step(carry: Carry, part: tuple[Array, Carry, Array, Array]) -> tuple[Carry, Any]:
            token, start, fresh, allowed = part
            carry = _restarted(carry, start, fresh)
            return decoder(carry, token, Encoded(encoded, projected, allowed[:, None]))

        parts = tokens, starts, _edges(segments)[0].T, allowed.swapaxes(0, 1)
        outputs, weights = jax.lax.scan(step, jax.tree.map(lambda x: x[0], starts), parts)[1]
        if decoder.cross_attention is not None:
            probe.record(decoder.cross_attention, lambda: weights.transpose(1, 2, 0, 3))
        return dropout(outputs.swapaxes(0, 1), rate, keys[2])

    def output_layer(self, hidden: Float[Array, "*batch width"]) -> OutputLayer:
        return (self.embedding if self.output is None else self.output).as_output(hidden)

    def logits(self, hidden: Float[Array, "*batch width"]) -> Float[Array, "*batch vocabulary"]:
        return self.output_layer(hidden).logits()

    def empty_cache(self, slots: int, beams: int, capacity: int) -> Cache:
        """A state is as large after one token as after a thousand."""
        carry = jax.eval_shape(self.decoder.blocks.begin, jnp.zeros((1, self.config.width)))
        state = tuple(jnp.zeros((slots, beams, *x.shape[1:])) for x in (*carry.states, carry.fed))
        return Cache.empty([BeamState(state)], slots, beams, capacity)

    def read_source(self, source: Ids, mask: Bool[Array, "slots length"]) -> tuple[Source, ...]:
        """Its layers are what attention reads, and the summary that the decoder starts from."""
        segment_ids = mask.astype(jnp.int32)
        encoded = self.encoder(self._embed(source), segment_ids)
        summary = _summaries(encoded, segment_ids, mask[:, None])[:, None]
        attended = KeysValues.of(self.decoder.blocks.keys(encoded)[:, :, None], encoded[:, :, None])
        return (Source([attended, KeysValues(summary, summary)], mask),)

    def extend(self, ids: Ids, counts: Int[Array, "slots"], cache: Cache) -> tuple[Vectors, Cache]:
        decoder, (state,), (((attended, summary), mask),) = (
            self.decoder.blocks,
            cache.layers,
            cache.sources,
        )
        source = Encoded(attended.values[:, 0], attended.keys[:, 0].mT, mask[:, None])
        start = decoder.begin(jnp.repeat(summary.keys[:, 0, 0], cache.beams, axis=0))

        def step(arrays: tuple[Array, ...], token: tuple[Array, ...]) -> tuple[Any, Array]:
            projected, position = token
            carry = _restarted(Carry(list(arrays[:-1]), arrays[-1]), start, position == 0)
            carry, (output, _) = decoder(carry, projected, source)
            return (*carry.states, carry.fed), output

        assert isinstance(state, BeamState)
        new_tokens, cache = cache.advance(ids.shape[1], counts)
        inputs = decoder.cells[0].input(self._embed(ids)), new_tokens.positions
        hidden, state = state.scan(step, inputs, new_tokens.real)
        return hidden, dataclasses.replace(cache, layers=[state])

    def _embed(self, ids: Ids) -> Vectors:
        check_ids(ids, self.vocabulary)
        return self.embedding(ids) * (self.config.width**0.5 if self.config.scale_embeddings else 1)

    @staticmethod
    def settings(config: ModelConfig) -> UsedSettings:
        cells = uses("recurrent alignment layers decoder_layers", options="max_context")
        return EVERY_MODEL | TOKENS | cells

    @staticmethod
    def work(config: ModelConfig, outputs: int, source: int, target: int) -> Work:
        passes = Pass(config.layers, source), Pass(config.num_decoder_layers, target, source)
        return RecurrentWork(config, outputs, passes)


def _restarted(carry: Carry, start: Carry, fresh: Bool[Array, "rows"]) -> Carry:
    return Carry(*jax.tree.map(lambda a, b: jnp.where(fresh, a.T, b.T).T, start, carry))


def _edges(segments: Ids) -> tuple[Bool[Array, "batch length"], Bool[Array, "batch length"]]:
    """The first and the last token of each text."""
    return positions_in(segments) == 0, positions_in(segments[:, ::-1])[:, ::-1] == 0


def _summaries(
    encoded: Vectors, segments: Ids, allowed: Bool[Array, "batch queries length"]
) -> Float[Array, "batch queries width"]:
    """The whole source in one vector: where the forward and the backward reading each end."""
    first, last = _edges(segments)
    forwards, backwards = jnp.split(encoded, 2, axis=-1)
    ends = jnp.concatenate([forwards * last[..., None], backwards * first[..., None]], axis=-1)
    return jnp.einsum("bqk,bkd->bqd", allowed.astype(ends.dtype), ends, precision="highest")
