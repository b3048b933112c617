"""What the next token may be: lengths, repetition, and forced and banned tokens."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from transformer_jax.inference.config import DecodeConfig

Scores = Float[Array, "rows vocabulary"]
History = Int[Array, "rows places"]
"""A sequence so far, with -1 where there is no token."""


@dataclasses.dataclass(frozen=True)
class Rules:
    config: DecodeConfig
    prompts: History
    """The decoder's prompts, padded on the left."""
    limits: Int[Array, "batch"]
    generated: Int[Array, "batch"] | None = None
    """The tokens of the output that earlier searches made, which now end the prompts."""
    remaining: Int[Array, "batch"] | None = None
    """The tokens that the output may still get, where this search stops short of that."""

    def select(self, rows: Int[Array, "rows"]) -> "Rules":
        arrays = self.prompts, self.limits, self.generated, self.remaining
        return Rules(self.config, *jax.tree.map(lambda x: x[rows], arrays))

    def __call__(self, scores: Scores, tokens: Int[Array, "rows size"], made: Array) -> Scores:
        """The next token's scores under the rules. The order is that of transformers."""
        config, every = self.config, np.arange(scores.shape[1])
        generated = jnp.zeros_like(self.limits) if self.generated is None else self.generated
        remaining = self.limits if self.remaining is None else self.remaining
        prompts, generated, remaining = (
            jnp.repeat(x, config.beams, axis=0) for x in (self.prompts, generated, remaining)
        )
        in_output = generated[:, None] + made
        history = jnp.hstack([prompts, jnp.where(jnp.arange(tokens.shape[1]) < made, tokens, -1)])

        if (penalty := config.repetition_penalty) != 1:
            penalised = jnp.where(scores < 0, scores * penalty, scores / penalty)
            scores = jnp.where(_among(history, len(every)), penalised, scores)
        if size := config.no_repeat_ngram_size:
            repeats = _repeats(history, prompts.shape[1] + made, size)
            scores = jnp.where(_among(repeats, len(every)), -jnp.inf, scores)
        if config.min_new_tokens or config.min_length:
            length = jnp.sum(prompts >= 0, axis=1, keepdims=True) + made
            short = (in_output < config.min_new_tokens) | (length < config.min_length)
            scores = jnp.where(short & np.isin(every, config.end_tokens or ()), -jnp.inf, scores)
        if config.banned_tokens:
            scores = jnp.where(np.isin(every, config.banned_tokens), -jnp.inf, scores)
        if config.banned_first_tokens:
            banned = (in_output == 0) & np.isin(every, config.banned_first_tokens)
            scores = jnp.where(banned, -jnp.inf, scores)
        for token, now in (
            (config.forced_first_token, in_output == 0),
            (config.forced_last_token, made == remaining[:, None] - 1),
        ):
            if token is not None:
                scores = jnp.where(now, jnp.where(every == token, 0.0, -jnp.inf), scores)
        return scores


def _among(tokens: History, vocabulary: int) -> Bool[Array, "rows vocabulary"]:
    marks = jnp.zeros((len(tokens), vocabulary), bool).at[jnp.arange(len(tokens))[:, None], tokens]
    return marks.set(True, mode="drop", wrap_negative_indices=False)


def _repeats(history: History, end: Array, size: int) -> History:
    """The tokens that have followed the latest `size - 1` tokens before."""
    padded = jnp.pad(history, ((0, 0), (size - 1, 0)), constant_values=-1)
    same = history >= 0
    for back in range(size - 1):
        earlier = padded[:, back : back + history.shape[1]]
        same &= (earlier >= 0) & (earlier == padded[:, end + back, None])
    return jnp.where(same, history, -1)
