"""Why divide by the root of d? The softmax's entropy and gradient by d, with and without."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import transformer_jax as tj
from benchmarks.lab.common import Results, experiment, lines, panels

DEPTHS = (4, 16, 64, 256, 1024)


def softmax_at(depth: int, scale: float | None) -> dict[str, float]:
    """Medians over 4,096 queries, each with 64 keys, with independent features of variance 1."""
    query, key = np.random.default_rng(0).normal(size=(2, 64, 64, depth))
    weights = np.asarray(tj.scaled_dot_product_attention(query, key, key, scale=scale)[1], float)
    jacobian = weights[..., None] * (np.eye(64) - weights[..., None, :])  # by the scores
    return {
        "entropy": float(np.median(-np.sum(weights * np.log2(weights + 1e-300), axis=-1))),
        "gradient": float(np.median(np.linalg.norm(jacobian, axis=(-2, -1)))),
    }


def measure(data: Path, out: Path) -> Results:
    scales = {"divided by √d": None, "not divided": 1.0}
    return {name: {d: softmax_at(d, scale) for d in DEPTHS} for name, scale in scales.items()}


def draw(results: Results) -> Figure:
    figure, (entropy, gradient) = panels(("d", "entropy in bits"), ("d", "size of the Jacobian"))
    lines(entropy, results, "entropy")
    lines(gradient, results, "gradient")
    gradient.set_yscale("log")
    return figure


if __name__ == "__main__":
    experiment(__file__, measure, draw)
