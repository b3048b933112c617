"""Generation on token ids: prefill and the whole loop, compiled as one program."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Int

from transformer_jax import sharding
from transformer_jax.decoding.beam import beam_search
from transformer_jax.decoding.config import DecodeConfig, SpecialTokens
from transformer_jax.decoding.sampling import Generated, Scores, sample
from transformer_jax.errors import UserError
from transformer_jax.models.text import EncoderDecoder, LanguageModel, check_ids

Model = EncoderDecoder | LanguageModel
CACHE_BYTES = 2**28
"""A batch is halved until its cache takes no more than this on each device."""


def generate(
    model: Model,
    ids: Int[Array, "batch length"],
    real: Int[Array, "batch length"] | None = None,
    *,
    start: int = 0,
    end: int | Sequence[int] = (),
    **options: Any,
) -> Generated:
    """Continues prompts, or with an encoder-decoder, writes a target for each source.

    `real` is 0 at padding, on either side. The options are those of `DecodeConfig`.
    """
    config = DecodeConfig().updated(**options)
    check_ids(ids, model.vocabulary)
    width = 1 if isinstance(model, EncoderDecoder) else ids.shape[1]
    room = model.config.context + 1 - width
    size = config.limit(1, default=room)
    if size < 1 or (model.config.positions == "learned" and config.limit(width, room) > room):
        raise UserError(
            f"A prompt of {width} tokens and the tokens to generate do not fit this model's "
            f"context of {model.config.context}. Shorten the prompt or lower max_new_tokens."
        )
    real = jnp.ones(ids.shape, jnp.int32) if real is None else real
    limits = jnp.full(len(ids), size)
    if config.max_length and not isinstance(model, EncoderDecoder):
        limits = jnp.minimum(limits, config.max_length - (real != 0).sum(axis=1))
    special = SpecialTokens(start, (end,) if isinstance(end, int) else tuple(end))
    batch = {"ids": ids, "real": real, "limits": limits, "numbers": jnp.arange(len(ids))}
    return _search(model, batch, config.seed, size, special, _method(config))


def generate_all(
    model: Model,
    mesh: Mesh,
    inputs: Sequence[Sequence[int]],
    limits: Sequence[int],
    special: SpecialTokens,
    config: DecodeConfig,
    numbers: Sequence[int] | None = None,
) -> list[list[int]]:
    """Generates for inputs of any lengths, in a few fixed shapes, and returns them in order.

    An input's randomness comes from the seed and its number, not from its neighbours.
    """
    numbers = range(len(inputs)) if numbers is None else numbers
    context = model.config.context
    widths = [min(_power_of_two(len(ids), 32), context) for ids in inputs]
    order = sorted(range(len(inputs)), key=lambda i: len(inputs[i]))
    outputs: list[list[int]] = [[] for _ in inputs]
    for width in sorted(set(widths)):
        group = [i for i in order if widths[i] == width]
        size = 64 * math.ceil(max(1, *(limits[i] for i in group)) / 64)
        rows = _rows(model, mesh, len(group), config.beams * (width + size))
        for first in range(0, len(group), rows):
            chosen = group[first : first + rows]
            batch: dict[str, np.ndarray]
            batch = {name: np.zeros((rows, width), np.int32) for name in ("ids", "real")}
            batch |= {name: np.zeros(rows, np.int32) for name in ("limits", "numbers")}
            for row, i in enumerate(chosen):
                batch["ids"][row, : len(inputs[i])] = inputs[i]
                batch["real"][row, : len(inputs[i])] = 1
                batch["limits"][row], batch["numbers"][row] = limits[i], numbers[i] % 2**31
            check_ids(batch["ids"], model.vocabulary)
            own = sharding.local_rows(mesh, rows)
            placed = sharding.shard_batch(mesh, {name: x[own] for name, x in batch.items()})
            with jax.set_mesh(mesh):
                found = _search(model, placed, config.seed, size, special, _method(config))
            tokens, lengths = jax.device_get(found)
            for row, i in enumerate(chosen):
                outputs[i] = tokens[row, : lengths[row]].tolist()
    return outputs


def _power_of_two(least: int, floor: int = 1) -> int:
    return max(floor, 1 << (least - 1).bit_length())


def _rows(model: Model, mesh: Mesh, inputs: int, places: int) -> int:
    config, devices = model.config, sharding.shards(mesh, "batch")
    row_bytes = 8 * places * config.layers * config.groups * config.depth
    most = 32 if jax.default_backend() == "cpu" else 256
    fit = _power_of_two(CACHE_BYTES // row_bytes // 2 + 1)
    return devices * min(most, fit, _power_of_two(math.ceil(inputs / devices)))


def _method(config: DecodeConfig) -> DecodeConfig:
    """The settings that shape the program. The others are its arguments, and compile nothing."""
    return config.replace(seed=0, max_new_tokens=None, max_length=None)


@functools.partial(jax.jit, static_argnums=(3, 4, 5))
def _search(
    model: Model,
    batch: dict[str, Array],
    seed: int,
    size: int,
    special: SpecialTokens,
    config: DecodeConfig,
) -> Generated:
    if isinstance(model, EncoderDecoder):
        logits, cache = model.prefill(batch["ids"], batch["real"], size, special.start)
    else:
        logits, cache = model.prefill(batch["ids"], batch["real"], size)

    def rules(scores: Scores, tokens: Array, count: Array) -> Scores:
        return jnp.where(np.isin(np.arange(model.vocabulary), special.banned), -jnp.inf, scores)

    how: dict[str, Any] = {"size": size, "ends": special.ends, "config": config, "rules": rules}
    if config.beams > 1:
        found = beam_search(model.step, logits, cache, batch["limits"], **how)
    else:
        keys = jax.vmap(jax.random.fold_in, (None, 0))(jax.random.key(seed), batch["numbers"])
        found = sample(model.step, logits, cache, batch["limits"], keys, **how)
    return jax.tree.map(sharding.constrain, found)  # whole on every host
