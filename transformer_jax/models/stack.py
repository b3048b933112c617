"""Stacks of blocks: vectors in, vectors out."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from transformer_jax.errors import UserError
from transformer_jax.hardware.compute import DEFAULT, Compute
from transformer_jax.layers import auxiliary
from transformer_jax.layers.attention import probe
from transformer_jax.layers.attention.context import Layout
from transformer_jax.layers.attention.kv_cache import Cache, LayerCache, NewTokens, Source
from transformer_jax.layers.attention.masks import Mask
from transformer_jax.layers.attention.multi_head import MultiHeadAttention, Vectors
from transformer_jax.layers.auxiliary import AuxiliaryLosses
from transformer_jax.layers.block import Block, BlockOutput, OutputPositions, gather_positions
from transformer_jax.layers.dropout import Key, fold, split
from transformer_jax.layers.embedding import Embedding
from transformer_jax.layers.norms import NoNorm
from transformer_jax.layers.parameters import Role
from transformer_jax.layers.positions import (
    RelativePositions,
    RoPE,
    alibi,
    frequencies,
    positions_in,
    stretched,
    yarn,
    yarn_gain,
)
from transformer_jax.models.block_parts import add_lora, block_parts, make_norm
from transformer_jax.models.config import ModelConfig
from transformer_jax.sharding import constrain
from transformer_jax.utils.flax import nnx

SegmentIds = Int[Array, "batch length"] | None


class LayerInputs(NamedTuple):
    """The fields of a `Layout` that differ from layer to layer."""

    rope: RoPE | None
    token_values: Vectors | None


def positions_of(x: Array, segments: SegmentIds) -> Int[Array, "#batch length"]:
    return jnp.arange(x.shape[1])[None] if segments is None else positions_in(segments)


class Stack(nnx.Module):
    """The blocks of an encoder or a decoder, with the final norm of a pre-norm model."""

    def __init__(
        self,
        config: ModelConfig,
        *,
        rngs: nnx.Rngs,
        causal: bool = False,
        cross: bool = False,
        vocabulary: int = 0,
        compute: Compute = DEFAULT,
    ) -> None:
        """A stack that is given the `vocabulary` of its tokens can have value embeddings."""
        if config.recurrent:
            raise UserError("model.recurrent is for the task translation. Leave it out.")
        layers = config.num_decoder_layers if cross else config.layers
        tables = config.value_embeddings if vocabulary else 0
        parts = (block_parts(config, cross, compute, rngs, i, tables > 0) for i in range(layers))
        self.blocks = nnx.List([Block(**x, embedding_skip=config.embedding_skip) for x in parts])
        if not config.first_norm:
            self.blocks[0].mixer_norm = NoNorm(config.width, keep_dtype=True)
        shape = vocabulary, config.num_kv_heads * config.head_dim
        self.value_embeddings = nnx.List(
            [Embedding(*shape, zero=True, rngs=rngs) for _ in range(tables)]
        )
        ends_normed = config.norm_place == "post"
        self.norm = None if ends_normed else make_norm(config, rngs, keep_dtype=True)
        sizes = config.heads, config.relative_buckets, config.relative_reach
        relative = config.positions == "relative"
        self.relative = RelativePositions(*sizes, causal=causal, rngs=rngs) if relative else None
        add_lora(self.blocks, config.lora_rank, rngs)
        self.config, self.causal, self.compute = config, causal, compute

    def __call__(
        self,
        x: Vectors,
        segments: SegmentIds = None,
        encoded: Vectors | None = None,
        encoded_segments: SegmentIds = None,
        *,
        ids: Int[Array, "batch length"] | None = None,
        position_vectors: Vectors | None = None,
        encoded_position_vectors: Vectors | None = None,
        wanted: OutputPositions = None,
        segment_lengths: Int[Array, "batch documents"] | None = None,
        dropout_key: Key = None,
    ) -> Vectors:
        """The full pass. `encoded` is an encoder's output, for a stack with cross-attention.

        `ids` are the tokens behind x, which value embeddings need. Position vectors, as in DETR,
        are added in every layer to the inputs of queries and keys.
        """
        mask = Mask(self.causal, segments, segments, segment_lengths=segment_lengths)
        x, inputs = (
            x.astype(self.compute.residual_dtype),
            self._inputs(positions_of(x, segments), ids),
        )
        layout = self._layout(mask, x)._replace(position_vectors=position_vectors)
        cross_mask = Mask(False, segments, encoded_segments)

        def run(
            block: Block, x: Vectors, own: LayerInputs, key: Key, wanted: OutputPositions = None
        ) -> BlockOutput:
            source = None
            if encoded is not None:
                source = block.project_source(encoded, encoded_position_vectors), cross_mask
            return self._run(block, x, layout, own, source, None, key, wanted)

        if self.compute.remat is True and not probe.is_on():
            run = jax.checkpoint(run, prevent_cse=not self.compute.scan)
        if encoded is not None:
            encoded = encoded.astype(self.compute.activation_dtype)
        losses: AuxiliaryLosses = {}
        count, scanned = len(self.blocks), self._scanned()
        for i, key in enumerate(split(dropout_key, count)):
            if i not in scanned:
                last = wanted if i == count - 1 else None
                x, _, added = run(self.blocks[i], x, inputs[i], key, last)
            elif i == scanned.start:
                x, added = self._scan(run, x, scanned, inputs, dropout_key)
                x = gather_positions(x, wanted if scanned.stop == count else None)
            else:
                continue
            losses = auxiliary.added(losses, added)
        auxiliary.report(losses)
        return self._finish(x)

    def _run(
        self, block: Block, x: Vectors, layout: Layout, own: LayerInputs, *arguments: Any
    ) -> BlockOutput:
        """A part from outside may give a wider type, which the next block must not inherit."""
        output = block.run(x, layout._replace(**own._asdict()), *arguments)
        return output._replace(hidden=output.hidden.astype(x.dtype))

    @property
    def _period(self) -> int:
        """After this many layers, the kinds of attention and the value embeddings repeat."""
        period = math.lcm(self.config.attention.count(",") + 1, len(self.value_embeddings) or 1)
        return min(period, len(self.blocks))

    def _scanned(self) -> range:
        """The layers that run in a scan: whole periods of blocks that are built alike."""
        if not self.compute.scan or probe.is_on():
            return range(0)
        first, count = int(not self.config.first_norm), len(self.blocks)
        return range(first, count - (count - first) % self._period)

    def _scan(
        self,
        run: Callable[[Block, Vectors, LayerInputs, Key], BlockOutput],
        x: Vectors,
        layers: range,
        inputs: list[LayerInputs],
        dropout_key: Key,
    ) -> tuple[Vectors, AuxiliaryLosses]:
        """The layers as one `lax.scan`, whose step runs a whole period."""
        period = self._period

        def one_round(x: Vectors, part: tuple[list[Block], Array]) -> tuple[Vectors, Any]:
            losses: AuxiliaryLosses = {}
            for i, block in enumerate(part[0]):
                key = None if dropout_key is None else fold(dropout_key, part[1] + i)
                x, _, added = run(block, x, inputs[layers[i]], key)
                losses = auxiliary.added(losses, added)
            return x, losses

        stacked = [
            self._stacked([self.blocks[n] for n in layers[i::period]]) for i in range(period)
        ]
        x, losses = jax.lax.scan(one_round, x, (stacked, jnp.array(layers[::period])))
        return x, jax.tree.map(lambda rounds: rounds.sum(axis=0), losses)

    def empty_cache(self, slots: int, beams: int, capacity: int) -> Cache:
        mixers = (cast(MultiHeadAttention, block.mixer) for block in self.blocks)
        layers = [mixer.empty_cache(slots, beams, capacity) for mixer in mixers]
        return Cache.empty(layers, slots, beams, capacity)

    def project_source(self, encoded: Vectors, mask: Bool[Array, "slots length"]) -> Source:
        encoded = encoded.astype(self.compute.activation_dtype)
        return Source([block.project_source(encoded) for block in self.blocks], mask)

    def extend(
        self,
        x: Vectors,
        new_tokens: NewTokens,
        cache: Cache,
        ids: Int[Array, "slots tokens"] | None = None,
    ) -> tuple[Vectors, Cache]:
        """The output for new tokens, which read the cache and join it."""
        x, inputs = x.astype(self.compute.residual_dtype), self._inputs(new_tokens.positions, ids)
        layout = self._layout(Mask(visible=new_tokens.visible), x)._replace(new_tokens=new_tokens)
        if layout.by_distance is not None:
            bias = jnp.moveaxis(layout.by_distance(new_tokens.distances), -1, 1)
            layout = layout._replace(bias=bias)

        @jax.jit  # so that blocks of one kind are traced once
        def run(
            block: Block, x: Vectors, own: LayerInputs, projected: Any, kv_cache: LayerCache
        ) -> BlockOutput:
            source = projected and (projected, Mask(visible=cache.sources[0].mask[:, None]))
            return self._run(block, x, layout, own, source, kv_cache)

        layers = []
        for index, (block, kv_cache) in enumerate(zip(self.blocks, cache.layers, strict=True)):
            projected = cache.sources[0].layers[index] if cache.sources else None
            x, extended, _ = run(block, x, inputs[index], projected, kv_cache)
            layers.append(extended)
        return self._finish(x), dataclasses.replace(cache, layers=layers)

    def _layout(self, mask: Mask, x: Vectors) -> Layout:
        """What all layers share, given the first one's input."""
        by_distance: Any = self.relative
        if self.config.positions == "alibi":
            by_distance = functools.partial(alibi, heads=self.config.heads)
        return Layout(mask, by_distance=by_distance, stack_input=x)

    def _inputs(self, positions: Int[Array, "#batch length"], ids: Any) -> list[LayerInputs]:
        # As with token vectors, the factor lets AdamW move a table as fast as the matrices.
        scale, dtype = self.config.width**0.5, self.compute.activation_dtype
        values = [(table(ids) * scale).astype(dtype) for table in self.value_embeddings] or [None]
        ropes = self._ropes(positions)
        return [LayerInputs(rope, values[i % len(values)]) for i, rope in enumerate(ropes)]

    def _ropes(self, positions: Int[Array, "#batch length"]) -> list[RoPE | None]:
        """Each layer's rotation."""
        config, gain = self.config, 1.0
        if "rotary" not in config.positions:
            return [None] * len(self.blocks)
        size, base, factor = config.head_dim, config.rotary_base, config.rotary_factor
        if config.yarn_context:
            rates = yarn(size, base, factor, config.yarn_context, config.yarn_turns)
            gain = config.yarn_gain or yarn_gain(factor)
        else:
            stored = config.rotary_rates
            rates = np.array(stored, np.float32) if stored else frequencies(size, base)
            rates = stretched(rates, factor, config.rotary_band)
        usual = near = RoPE.at(positions, rates, self.compute, gain)
        names = config.attention_names(len(self.blocks))
        if config.window_rotary_base and "window" in names:
            near = RoPE.at(positions, frequencies(size, config.window_rotary_base), self.compute)
        return [near if name == "window" else usual for name in names]

    def _finish(self, x: Vectors) -> Vectors:
        return (x if self.norm is None else self.norm(x)).astype(jnp.float32)

    def _stacked(self, blocks: list[Block]) -> Block:
        """One block whose weights have a leading axis of layers.

        Weights are stored layer by layer and stacked only here, so that checkpoints are the same
        with and without scanning. On an accelerator the copy is made in the compute type.
        """

        def stack(*weights: nnx.Variable) -> nnx.Variable:
            declared = weights[0].get_metadata()  # A plain Flax parameter declares nothing.
            is_matrix = declared.get("role", Role.VECTOR).is_matrix
            narrow = is_matrix and self.compute.platform.narrow_activations
            dtype = self.compute.dtype if narrow else None
            stacked = jnp.stack([weight[...].astype(dtype or weight.dtype) for weight in weights])
            axes = declared.get("axes")
            return weights[0].replace(constrain(stacked, None, *axes) if axes else stacked)

        return jax.tree.map(stack, *blocks, is_leaf=lambda x: isinstance(x, nnx.Param))
