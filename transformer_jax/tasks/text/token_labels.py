"""What the tasks share that give each token a label, in sequences of any length."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from jax.sharding import Mesh
from jaxtyping import Float

from transformer_jax.inference.encoders import head_logits
from transformer_jax.tasks.text import encoder_task
from transformer_jax.tasks.text.encoder_task import Encoded, EncoderTask


class TokenTask(EncoderTask):
    head = "tags"

    def in_windows(
        self, ids: list[int], targets: np.ndarray, weights: np.ndarray
    ) -> Iterator[Encoded]:
        frame = self.tokenizer.frame
        around = len(frame.before), len(frame.after)
        for read, taken in self._windows(len(ids)):
            (inputs, types), counted = frame(ids[read]), np.zeros_like(weights)
            counted[taken] = weights[taken]
            labelled = {
                "targets": np.pad(targets[read], around),
                "weights": np.pad(counted[read], around),
            }
            yield {"inputs": inputs, "types": types, **labelled}

    def chances(
        self, model: Any, mesh: Mesh, sequences: Sequence[list[int]]
    ) -> Iterator[Float[np.ndarray, "tokens labels"]]:
        frame = self.tokenizer.frame
        framed = (frame(ids[read]) for ids in sequences for read, _ in self._windows(len(ids)))
        rows = [{"ids": ids, "types": types} for ids, types in framed]
        logits = iter(head_logits(model, mesh, rows))
        for ids in sequences:
            chances = np.zeros((len(ids), len(self.labels)))
            for read, taken in self._windows(len(ids)):
                skipped = len(frame.before) + taken.start - read.start
                chances[taken] = encoder_task.softmax(next(logits)[skipped:])[: len(ids[taken])]
            yield chances

    def _windows(self, length: int) -> Iterator[tuple[slice, slice]]:
        """What each window reads, and the middle part of it whose labels are taken."""
        margin = self.room // 8 if length > self.room else 0
        for start in range(0, length, self.room - 2 * margin):
            first = max(start - margin, 0)
            yield slice(first, first + self.room), slice(start, start + self.room - 2 * margin)
