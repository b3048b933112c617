"""Several models with one vocabulary, which generate and score as one."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from transformer_jax.layers.attention.kv_cache import Cache, LayerCache, Source
from transformer_jax.layers.attention.multi_head import Vectors
from transformer_jax.models.text import Decodable, Ids
from transformer_jax.utils.flax import nnx


class Ensemble(nnx.Module):
    """Gives each token the mean of its members' probabilities. Their shapes may differ.

    Its hidden vectors are the members' side by side, and its cache has their layers in turn.
    """

    def __init__(self, members: Sequence[Decodable]) -> None:
        self.members: Any = nnx.List(members)
        self.config = min((member.config for member in members), key=lambda x: x.context)
        self.vocabulary, self.has_encoder = members[0].vocabulary, members[0].has_encoder

    def read_source(self, source: Ids, mask: Bool[Array, "slots length"]) -> tuple[Source, ...]:
        return tuple(x for member in self.members for x in member.read_source(source, mask))

    def empty_cache(self, slots: int, beams: int, capacity: int) -> Cache:
        caches = [member.empty_cache(slots, beams, capacity) for member in self.members]
        return dataclasses.replace(caches[0], layers=[x for cache in caches for x in cache.layers])

    def extend(self, ids: Ids, counts: Int[Array, "slots"], cache: Cache) -> tuple[Vectors, Cache]:
        hidden: list[Vectors] = []
        layers: list[LayerCache] = []
        for index, member in enumerate(self.members):
            count = len(jax.eval_shape(functools.partial(member.empty_cache, 1, 1, 1)).layers)
            part = dataclasses.replace(
                cache,
                layers=cache.layers[len(layers) : len(layers) + count],
                sources=cache.sources[index : index + 1],
            )
            vectors, part = member.extend(ids, counts, part)
            hidden.append(vectors)
            layers += part.layers
        extended = dataclasses.replace(part, layers=layers, sources=cache.sources)
        return jnp.concatenate(hidden, axis=-1), extended

    def logits(self, hidden: Float[Array, "*batch width"]) -> Float[Array, "*batch vocabulary"]:
        ends = list(itertools.accumulate(member.config.width for member in self.members))
        parts = zip(self.members, jnp.split(hidden, ends[:-1], axis=-1), strict=True)
        logprobs = jnp.stack([jax.nn.log_softmax(member.logits(x)) for member, x in parts])
        return jax.nn.logsumexp(logprobs, axis=0) - math.log(len(ends))
