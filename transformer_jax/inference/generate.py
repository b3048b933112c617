"""Generation on token ids: prefill and the whole loop, compiled as one program."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Int

from transformer_jax import sharding
from transformer_jax.errors import UserError
from transformer_jax.inference.batching import in_batches, power_of_two
from transformer_jax.inference.beam import BeamSearch
from transformer_jax.inference.config import DecodeConfig
from transformer_jax.inference.rules import Rules, Scores
from transformer_jax.inference.sampling import Generated, Sampler, State
from transformer_jax.models.text import check_ids

Model = Any
"""It has `config`, `vocabulary`, `has_encoder`, `prefill` and `step`, as those of `models/` do."""
Listener = Callable[[int], None]
CACHE_BYTES = 2**29
"""A batch is halved until its cache takes no more than this on each device."""


class Past(NamedTuple):
    """The whole of a sequence whose input is only a window of it."""

    ids: list[int]
    """The prompt, and all that has been generated."""
    generated: int
    limit: int
    """The most tokens to generate, in all windows together."""

    @property
    def remaining(self) -> int:
        return self.limit - self.generated


def generate(
    model: Model,
    ids: Int[Array, "batch length"],
    real: Int[Array, "batch length"] | None = None,
    *,
    start: int = 0,
    **options: Any,
) -> Generated:
    """Continues prompts, or with an encoder-decoder, writes a target after the `start` token.

    `real` is 0 at padding, on either side. The options are those of `DecodeConfig`.
    """
    config = DecodeConfig().updated(**options)
    check_ids(ids, model.vocabulary)
    width = 1 if model.has_encoder else ids.shape[1]
    room = model.config.context + 1 - width
    size = config.limit(1, default=room)
    if size < 1 or (model.config.positions == "learned" and config.limit(width, room) > room):
        raise UserError(
            f"A prompt of {width} tokens and the tokens to generate do not fit this model's "
            f"context of {model.config.context}. Shorten the prompt or lower max_new_tokens."
        )
    real = jnp.ones(ids.shape, jnp.int32) if real is None else real
    limits = jnp.full(len(ids), size)
    if config.max_length and not model.has_encoder:
        limits = jnp.minimum(limits, config.max_length - (real != 0).sum(axis=1))
    batch = {"ids": ids, "real": real, "limits": limits, "numbers": jnp.arange(len(ids))}
    return _search(_Job.of(model, batch, config, start, size))


def generate_all(
    model: Model,
    mesh: Mesh,
    inputs: Sequence[Sequence[int]],
    limits: Sequence[int],
    numbers: Sequence[int],
    start: int,
    config: DecodeConfig,
    listener: Listener | None = None,
    encoded: Sequence[np.ndarray] = (),
    pasts: Sequence[Past] = (),
) -> list[list[int]]:
    """Generates for inputs of any lengths, in a few fixed shapes, and returns them in order.

    An input's randomness comes from the seed and its number, not from its neighbours. A listener
    hears each token of a lone input as it is chosen, unless beams keep that open until the end.
    `encoded` has an encoder's output for each input, for a model whose source is not text.
    With `pasts`, the rules about length and repetition hold for those, and not for the inputs.
    """
    shape = model.config
    widths = [min(power_of_two(len(ids), 32), shape.context) for ids in inputs]
    sizes: dict[int, int] = {}
    for ids, width, limit in zip(inputs, widths, limits, strict=True):
        check_ids(np.array(ids), model.vocabulary)
        sizes[width] = max(sizes.get(width, 64), 64 * math.ceil(limit / 64))

    def most_rows(width: int) -> int:
        place = 8 * shape.layers * shape.num_kv_heads * shape.head_dim
        fit = CACHE_BYTES // (place * config.beams * (width + sizes[width]))
        return min(fit, 32 if jax.default_backend() == "cpu" else 256)

    def run(batch: dict[str, Array], width: int) -> Generated:
        job = _Job.of(model, batch, config, start, sizes[width])
        if listener is None or len(inputs) > 1 or config.beams > 1 or not limits[0]:
            return _search(job)
        return _stepwise(job, listener)

    rows: list[dict[str, Any]] = [
        {"ids": ids, "limits": limit, "numbers": number % 2**31}
        for ids, limit, number in zip(inputs, limits, numbers, strict=True)
    ]
    for row, vectors in zip(rows, encoded, strict=False):
        row["encoded"] = vectors
    longest = power_of_two(max((len(past.ids) for past in pasts), default=1), 32)
    for row, past in zip(rows, pasts, strict=False):
        row |= {"generated": past.generated, "remaining": past.remaining}
        if config.reads_history:
            row["history"] = np.array([[-1] * (longest - len(past.ids)) + past.ids], np.int32)
    found = in_batches(run, mesh, rows, widths, most_rows)
    return [tokens[:length].tolist() for tokens, length in found]


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["model", "batch", "seed"],
    meta_fields=["config", "start", "size"],
)
@dataclasses.dataclass(frozen=True)
class _Job:
    model: Model
    batch: dict[str, Array]
    seed: int
    config: DecodeConfig
    start: int
    size: int

    @classmethod
    def of(
        cls, model: Model, batch: dict[str, Array], config: DecodeConfig, start: int, size: int
    ) -> "_Job":
        named = config.forced_first_token or 0, config.forced_last_token or 0, start
        check_ids(np.array(named), model.vocabulary)
        # The seed and the limits are the program's arguments, so a change compiles nothing.
        method = config.replace(seed=0, max_new_tokens=None, max_length=None)
        method = method.replace(chat=False, by_sentence=None)
        return cls(model, batch, config.seed, method, start, size)

    def prefill(self) -> tuple[Scores, Any]:
        ids, real = self.batch["ids"], self.batch["real"]
        if self.model.has_encoder:
            return self.model.prefill(ids, real, self.size, self.start)
        heard = [self.batch["encoded"]] if "encoded" in self.batch else []
        return self.model.prefill(ids, real, self.size, *heard)

    @property
    def rules(self) -> Rules:
        ids, real = self.batch["ids"], self.batch["real"] != 0
        if self.model.has_encoder:
            prompts = jnp.full((len(ids), 1), self.start)
        elif "history" in self.batch:
            prompts = self.batch["history"][:, 0]
        else:
            prompts = jnp.take_along_axis(jnp.where(real, ids, -1), jnp.argsort(real), axis=1)
        earlier = self.batch.get("generated"), self.batch.get("remaining")
        return Rules(self.config, prompts, self.batch["limits"], *earlier)

    @property
    def stragglers(self) -> int:
        """A CPU pays for each row, ended or not, so a second, smaller loop is worth compiling."""
        rows, alone = len(self.batch["ids"]), sharding.active_mesh() is None
        return rows // 4 if rows >= 8 and alone and jax.default_backend() == "cpu" else 0

    @property
    def sampler(self) -> Sampler:
        fold = jax.vmap(jax.random.fold_in, (None, 0))
        keys = fold(jax.random.key(self.seed), self.batch["numbers"])
        return Sampler(self.model.step, self.batch["limits"], keys, self.config, self.rules)


@jax.jit
def _search(job: _Job) -> Generated:
    if job.config.beams > 1:
        search = BeamSearch(job.model.step, job.config, job.rules)
        found = search.run(*job.prefill(), job.size, job.stragglers)
    else:
        found = job.sampler.run(*job.prefill(), job.size)
    return jax.tree.map(sharding.constrain, found)  # whole on every host


def _stepwise(job: _Job, listener: Listener) -> Generated:
    state = _begin(job)
    while True:
        tokens, lengths, done = jax.device_get((state.tokens, state.lengths, state.done))
        listener(int(tokens[0, lengths[0] - 1]))
        if done.all():
            return Generated(tokens, lengths)
        state = _advance(job, state)


@jax.jit
def _begin(job: _Job) -> State:
    return job.sampler.begin(*job.prefill(), job.size)


@functools.partial(jax.jit, donate_argnums=1)
def _advance(job: _Job, state: State) -> State:
    return job.sampler.advance(state)
