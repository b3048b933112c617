"""Beam search for a whole batch at once."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from transformer_jax.inference.config import DecodeConfig, Step
from transformer_jax.inference.rules import Rules, Scores
from transformer_jax.inference.sampling import Generated, is_end


class _Beams(NamedTuple):
    tokens: Int[Array, "batch beams size"]
    totals: Float[Array, "batch beams"]
    """The log-probability of each unfinished beam."""
    finished: Float[Array, "batch beams"]
    """The best scores of finished sequences, in descending order."""
    best: Generated
    done: Bool[Array, "batch"]


class _State(NamedTuple):
    made: Int[Array, ""]
    """Tokens generated so far."""
    beams: _Beams
    cache: Any


@dataclasses.dataclass(frozen=True)
class BeamSearch:
    """Continues from a prefill's logits and cache. The cache's `select` follows the beams."""

    step: Step
    config: DecodeConfig
    rules: Rules

    def run(self, logits: Scores, cache: Any, size: int, stragglers: int = 0) -> Generated:
        """Each row's best sequence. The last `stragglers` rows go on as a batch of their own."""
        state = self._until(self._begin(logits, cache, size), stragglers)
        if not stragglers:
            return state.beams.best
        rows, beams = jnp.argsort(state.beams.done)[:stragglers], self.config.beams
        cache = state.cache.select((rows[:, None] * beams + jnp.arange(beams)).reshape(-1), rows)
        rest = _State(state.made, jax.tree.map(lambda x: x[rows], state.beams), cache)
        late = dataclasses.replace(self, rules=self.rules.select(rows))._until(rest, 0).beams.best
        return jax.tree.map(lambda whole, part: whole.at[rows].set(part), state.beams.best, late)

    def _begin(self, logits: Scores, cache: Any, size: int) -> _State:
        batch, beams = len(logits), self.config.beams
        copies = jnp.repeat(jnp.arange(batch), beams)
        tokens = jnp.zeros((batch, beams, size), jnp.int32)
        nothing = jnp.full((batch, beams), -jnp.inf)
        start = _Beams(
            tokens=tokens,
            totals=nothing.at[:, 0].set(0),  # The beams start out equal, so only one may count.
            finished=nothing,
            best=Generated(tokens[:, 0], tokens[:, 0, 0]),
            done=self.rules.limits <= 0,
        )
        return self._extend(jnp.int32(0), start, logits[copies], cache.select(copies))

    def _until(self, state: _State, unfinished: int) -> _State:
        def advance(state: _State) -> _State:
            newest = state.beams.tokens[:, :, state.made - 1].reshape(-1)
            return self._extend(state.made, state.beams, *self.step(newest, state.cache))

        return jax.lax.while_loop(lambda s: jnp.sum(~s.beams.done) > unfinished, advance, state)

    def _extend(self, made: Array, old: _Beams, logits: Scores, cache: Any) -> _State:
        config, limits, (batch, beams, size) = self.config, self.rules.limits, old.tokens.shape
        ends, row = config.end_tokens or (), jnp.arange(batch)[:, None]
        count, vocabulary = made + 1, logits.shape[-1]

        def penalised(totals: Array, length: Array) -> Array:
            return totals / length.astype(jnp.float32) ** config.length_penalty

        scores = self.rules(jax.nn.log_softmax(logits), old.tokens.reshape(-1, size), made)
        totals = old.totals[..., None] + scores.reshape(batch, beams, vocabulary)
        # With this many candidates, `beams` of them go on even if every beam could also end.
        wanted = beams * min(1 + len(ends), vocabulary)
        totals, flat = jax.lax.top_k(totals.reshape(batch, -1), wanted)
        parents, newest = jnp.divmod(flat, vocabulary)
        tokens = old.tokens[row, parents].at[:, :, made].set(newest)
        ended = is_end(newest, ends) | (count >= limits)[:, None]

        counts = ended & (jnp.arange(wanted) < beams) & ~old.done[:, None]
        scores = jnp.where(counts, penalised(totals, count), -jnp.inf)
        better = scores.max(axis=1) > old.finished[:, 0]
        winners = tokens[row[:, 0], scores.argmax(axis=1)]
        best = Generated(
            jnp.where(better[:, None], winners, old.best.tokens),
            jnp.where(better, count, old.best.lengths),
        )
        finished = jax.lax.top_k(jnp.concatenate([old.finished, scores], axis=1), beams)[0]

        totals, kept = jax.lax.top_k(jnp.where(ended, -jnp.inf, totals), beams)
        # A log-probability only falls, so this is the most that any beam can still score.
        hope = penalised(totals[:, 0], limits if config.length_penalty > 0 else count)
        done = old.done | (hope <= finished[:, 0]) | (count >= limits)
        if config.early_stopping is True:
            done |= finished[:, -1] > -jnp.inf
        elif config.early_stopping is False:
            done |= penalised(totals[:, 0], count) <= finished[:, -1]
        cache = cache.select((row * beams + parents[row, kept]).reshape(-1))
        return _State(count, _Beams(tokens[row, kept], totals, finished, best, done), cache)
