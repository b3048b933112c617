"""What does recurrence cost? Training speed by length, and the gradient by distance."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure

import transformer_jax as tj
from benchmarks.lab.common import Results, experiment, lines, panels, step_cost

PRESETS = {"rnn-plain": "rnn-plain", "rnn-bahdanau": "rnn-bahdanau", "rnn-luong": "rnn-luong"}
PRESETS |= {"Transformer": "multi30k"}
LENGTHS = (16, 32, 64, 128, 256)
DISTANCES = (1, 2, 4, 8, 16, 32, 64)


def gradient_by_distance(cell: str | None) -> dict[int, float]:
    """How much an untrained encoder's last output depends on the input so many tokens before."""
    if cell:
        config = tj.ModelConfig(recurrent=cell, layers=1, width=128)
        encoder = tj.RecurrentEncoderDecoder(config, 1, rngs=tj.Rngs(0)).encoder
    else:
        encoder = tj.Encoder(1, 128, 4, rngs=tj.Rngs(0))
    x, direction = np.random.default_rng(0).normal(size=(2, 64, 128, 128)).astype(np.float32)
    real = jnp.ones(x.shape[:2], jnp.int32)
    gradient = jax.jit(jax.grad(lambda x: jnp.sum((encoder(x, real) * direction)[:, -1])))(x)
    sizes = np.linalg.norm(np.asarray(gradient, np.float64), axis=-1).mean(axis=0)
    return {distance: float(sizes[-1 - distance]) for distance in DISTANCES}


def measure(data: Path, out: Path) -> Results:
    sizes = {"data.vocabulary": 4000, "train.batch_tokens": 2048}
    cells = {"GRU": "gru", "LSTM": "lstm", "Transformer": None}
    return {
        "steps": {
            name: {n: step_cost(preset, sizes | {"model.context": n}) for n in LENGTHS}
            for name, preset in PRESETS.items()
        },
        "gradients": {name: gradient_by_distance(cell) for name, cell in cells.items()},
    }


def draw(results: Results) -> Figure:
    length = "tokens in a source and in a target"
    figure, (speed, gradient) = panels(
        (length, "target tokens a second"), ("distance", "size of the gradient")
    )
    lines(speed, results["steps"], "tokens_per_second")
    speed.set_ylim(bottom=0)
    lines(gradient, results["gradients"])
    gradient.set_yscale("log")
    return figure


if __name__ == "__main__":
    experiment(__file__, measure, draw)
