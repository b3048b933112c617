"""The recurrent cells: GRU and LSTM."""

from typing import Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from transformer_jax.hardware.compute import DEFAULT, Compute
from transformer_jax.layers.linear import Linear
from transformer_jax.utils.flax import nnx

CellKind = Literal["gru", "lstm"]
GATES = {"gru": 3, "lstm": 4}
State = Float[Array, "batch parts width"]
"""The hidden state. An LSTM's second part is its cell state."""


class Cell(nnx.Module):
    """A GRU or LSTM cell. Its `input` layer is called apart, on all tokens at once."""

    def __init__(
        self, kind: CellKind, inputs: int, width: int, *, rngs: nnx.Rngs, compute: Compute = DEFAULT
    ) -> None:
        gates, axes = GATES[kind] * width, ("embed", None)
        self.input = Linear(inputs, gates, axes=axes, compute=compute, rngs=rngs)
        self.hidden = Linear(width, gates, bias=False, axes=axes, compute=compute, rngs=rngs)
        self.kind, self.width = kind, width

    def start(self, hidden: Float[Array, "batch width"]) -> State:
        parts = [hidden] if self.kind == "gru" else [hidden, jnp.zeros_like(hidden)]
        return jnp.stack(parts, axis=1).astype(jnp.float32)

    def __call__(self, state: State, projected: Float[Array, "batch gates"]) -> State:
        """The next state, given `self.input(x)`."""
        x, h = projected.astype(jnp.float32), self.hidden(state[:, 0])
        if self.kind == "gru":
            (x_reset, x_keep, x_new), (h_reset, h_keep, h_new) = (
                jnp.split(a, 3, -1) for a in (x, h)
            )
            new = jnp.tanh(x_new + jax.nn.sigmoid(x_reset + h_reset) * h_new)
            keep = jax.nn.sigmoid(x_keep + h_keep)
            return (keep * state[:, 0] + (1 - keep) * new)[:, None]
        input_gate, forget_gate, new, output_gate = jnp.split(x + h, 4, axis=-1)
        # The forget gate's bias of 1 makes the cell remember from the start of training.
        kept = jax.nn.sigmoid(forget_gate + 1) * state[:, 1]
        memory = kept + jax.nn.sigmoid(input_gate) * jnp.tanh(new)
        return jnp.stack([jax.nn.sigmoid(output_gate) * jnp.tanh(memory), memory], axis=1)

    def run(
        self,
        x: Float[Array, "batch length inputs"],
        fresh: Bool[Array, "batch length"],
        reverse: bool = False,
    ) -> Float[Array, "batch length width"]:
        """The hidden state after each token. It is reset to zero before a token that is `fresh`."""

        def step(state: State, token: tuple[Array, Array]) -> tuple[State, Array]:
            state = self(jnp.where(token[1][:, None, None], 0, state), token[0])
            return state, state[:, 0]

        tokens = self.input(x.swapaxes(0, 1)), fresh.T
        first = self.start(jnp.zeros((len(x), self.width)))
        return jax.lax.scan(step, first, tokens, reverse=reverse)[1].swapaxes(0, 1)
