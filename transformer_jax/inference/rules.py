"""What the next token may be: lengths, repetition, and forced and banned tokens."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from transformer_jax.inference.state import Method, Options, Sequences

T = TypeVar("T")
Logits = Float[Array, "slots beams vocabulary"]


class Rules(NamedTuple):
    """A step's logits under the rules. In a usual step, no rule passes over all of them."""

    logits: Logits
    """With -inf for the banned tokens."""
    normalisers: Float[Array, "slots beams"]
    """Of the model's own distribution."""
    forced: Int[Array, "slots"]
    """The one token that a slot may take, or -1."""
    forced_logits: Float[Array, "slots beams"]
    penalty: Float[Array, "slots"]
    history: Int[Array, "slots beams size"]

    @classmethod
    def of(cls, logits: Logits, sequences: Sequences, options: Options, method: Method) -> "Rules":
        # A CPU's product leaves the logits transposed. With the barrier they are turned only once.
        length, logits = sequences.lengths[:, 0], jax.lax.optimization_barrier(logits)
        normalisers = jax.nn.logsumexp(logits, axis=2)
        first = length == options.start
        last = (length == options.max_length - 1) & (options.forced_last_token >= 0)
        forced = jnp.where(first, options.forced_first_token, -1)
        forced = jnp.where(last, options.forced_last_token, forced)
        forced_logits = jnp.take_along_axis(logits, forced[:, None, None], 2, mode="clip")[..., 0]

        def ban_when(now: Bool[Array, "slots"], tokens: tuple[int, ...]) -> Array:
            ids = jnp.where(now[:, None, None], np.array(tokens, np.int32), -1)
            return jnp.broadcast_to(ids, (*normalisers.shape, len(tokens)))

        history = _history(sequences)
        banned = [
            ban_when(length >= 0, method.banned_tokens),
            ban_when(length < options.min_length, method.end_tokens),
            ban_when(first, method.banned_first_tokens),
        ]
        if size := method.no_repeat_ngram_size:
            banned.append(_repeats(history, sequences.lengths, size))
        # As -inf depends on all that has read the logits, XLA knows that it may overwrite them.
        lowest = jnp.minimum(normalisers + forced_logits, -jnp.inf)
        logits = _set(logits, jnp.concatenate(banned, axis=2), lowest)
        return cls(logits, normalisers, forced, forced_logits, options.repetition_penalty, history)

    @property
    def is_usual(self) -> Bool[Array, ""]:
        """Whether the bans, which `logits` has already, are the only rules in this step."""
        return jnp.all((self.penalty == 1) & (self.forced < 0))

    def apply(
        self, choose: Callable[[Logits, Array], T], *, normalised: bool, renormalize: bool = False
    ) -> T:
        """Calls `choose(scores, shifts)`. A token's score is its own plus its beam's shift.

        As in transformers, the penalty is on logits, or if `normalised`, on log-probabilities.
        With `renormalize`, the scores that the rules leave are log-probabilities again.
        """
        shifts = -self.normalisers * normalised

        def finish(scores: Logits, shifts: Array) -> T:
            return choose(scores, -jax.nn.logsumexp(scores, axis=2) if renormalize else shifts)

        def in_full() -> T:
            scores, penalty = self.logits + shifts[..., None], self.penalty[:, None, None]
            seen = _set(jnp.zeros(scores.shape, bool), self.history, jnp.ones(shifts.shape, bool))
            lowered = jnp.where(scores < 0, scores * penalty, scores / penalty)
            forced = self.forced[:, None, None]
            only_forced = jnp.where(jnp.arange(scores.shape[2]) == forced, 0.0, -jnp.inf)
            scores = jnp.where(forced >= 0, only_forced, jnp.where(seen, lowered, scores))
            return finish(scores, jnp.zeros_like(shifts))

        return jax.lax.cond(self.is_usual, lambda: finish(self.logits, shifts), in_full)  # type: ignore[no-any-return]

    def logprobs(self, beams: Int[Array, "slots n"], tokens: Int[Array, "slots n"]) -> Array:
        """The model's own log-probabilities of tokens that the rules allow."""
        slots = jnp.arange(len(tokens))[:, None]
        logits = self.logits.at[slots, beams, tokens].get(mode="clip")
        logits = jnp.where(tokens == self.forced[:, None], self.forced_logits[slots, beams], logits)
        return logits - self.normalisers[slots, beams]


def is_end(tokens: Int[Array, "*shape"], method: Method) -> Bool[Array, "*shape"]:
    return jnp.any(tokens[..., None] == np.array(method.end_tokens, np.int32), axis=-1)


def _history(sequences: Sequences) -> Int[Array, "slots beams size"]:
    """The tokens so far, and then -1."""
    written = jnp.arange(sequences.tokens.shape[2]) < sequences.lengths[..., None]
    return jnp.where(written, sequences.tokens, -1)


def _set(x: Logits, tokens: Int[Array, "slots beams n"], values: Array) -> Array:
    """Gives some tokens of each beam that beam's value. A token of -1 is none."""

    def of_beam(row: Array, ids: Array, value: Array) -> Array:
        return row.at[ids].set(value, mode="drop", wrap_negative_indices=False)

    return jax.vmap(jax.vmap(of_beam))(x, tokens, values)


def _repeats(history: Int[Array, "slots beams size"], lengths: Array, size: int) -> Array:
    """The tokens that have followed the latest `size - 1` tokens before, and -1 for the others."""
    padded = jnp.pad(history, ((0, 0), (0, 0), (size - 1, 0)), constant_values=-1)
    same = history >= 0
    for back in range(size - 1):
        earlier = padded[..., back : back + history.shape[2]]
        latest = jnp.take_along_axis(padded, lengths[..., None] + back, 2, mode="clip")
        same &= (earlier >= 0) & (earlier == latest)
    return jnp.where(same, history, -1)
