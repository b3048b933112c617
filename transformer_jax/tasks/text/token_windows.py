"""Labels each token of a sequence of any length, by reading it in overlapping windows."""

from collections.abc import Iterator, Sequence

import numpy as np
from jax.sharding import Mesh
from jaxtyping import Float, Int

from transformer_jax.data.pipeline.examples import Arrays
from transformer_jax.inference.encoders import head_logits
from transformer_jax.models.encoder import TextEncoder
from transformer_jax.tasks.base import Task
from transformer_jax.tasks.labels import softmax
from transformer_jax.tasks.text.encoder_inputs import max_text_length


class TokenWindows:
    def __init__(self, task: Task) -> None:
        self._frame, self._labels = task.tokenizer.frame, len(task.labels)
        self._size = max_text_length(task.tokenizer, task.context)

    def examples(
        self,
        ids: list[int],
        targets: Int[np.ndarray, "tokens"],
        weights: Float[np.ndarray, "tokens"],
    ) -> Iterator[Arrays]:
        """A training example for each window. Each token has weight in only one of them."""
        padding = len(self._frame.before), len(self._frame.after)
        for window, middle in self._windows(len(ids)):
            (inputs, types), counted = self._frame(ids[window]), np.zeros_like(weights)
            counted[middle] = weights[middle]
            yield {
                "inputs": inputs,
                "types": types,
                "targets": np.pad(targets[window], padding),
                "weights": np.pad(counted[window], padding),
            }

    def probabilities(
        self, model: TextEncoder, mesh: Mesh, sequences: Sequence[list[int]]
    ) -> Iterator[Float[np.ndarray, "tokens labels"]]:
        framed = (self._frame(ids[w]) for ids in sequences for w, _ in self._windows(len(ids)))
        logits = iter(head_logits(model, mesh, [{"ids": x, "types": types} for x, types in framed]))
        for ids in sequences:
            probabilities = np.zeros((len(ids), self._labels))
            for window, middle in self._windows(len(ids)):
                offset = len(self._frame.before) + middle.start - window.start
                probabilities[middle] = softmax(next(logits)[offset:])[: len(ids[middle])]
            yield probabilities

    def _windows(self, length: int) -> Iterator[tuple[slice, slice]]:
        """The tokens that each window reads, and those in its middle, which it labels."""
        margin = self._size // 8 if length > self._size else 0
        stride = self._size - 2 * margin
        for start in range(0, length, stride):
            first = max(start - margin, 0)
            yield slice(first, first + self._size), slice(start, start + stride)
