"""The arithmetic and the activation memory of a training step, by formula."""

import dataclasses
from typing import NamedTuple

from transformer_jax.hardware import Compute
from transformer_jax.layers import kernels
from transformer_jax.layers.recurrent import GATES
from transformer_jax.models.config import ModelConfig


class Pass(NamedTuple):
    """One row's way through one stack."""

    layers: int
    length: int
    source: int = 0
    """The length that cross-attention reads."""


@dataclasses.dataclass(frozen=True)
class Work:
    """What a model does for each row of a batch. The last pass ends in the output layer."""

    config: ModelConfig
    outputs: int
    passes: tuple[Pass, ...]
    stem: int = 0
    """The FLOPs before the first stack."""

    @property
    def tokens(self) -> int:
        return self.passes[-1].length

    def flops(self) -> int:
        """6 for each use of a matrix entry, and 12 heads depth for each pair of query and key.

        This is the formula of the PaLM paper: it counts no recomputation, and no saving by a mask.
        """
        c = self.config
        queries, keys = 2 * c.width * c.heads * c.depth, 2 * c.width * c.groups * c.depth
        feed_forward = (3 if c.gated else 2) * c.width * c.hidden
        total = self.stem + 6 * self.tokens * c.width * self.outputs
        for layers, length, source in self.passes:
            uses = length * (queries + keys + feed_forward)
            uses += length * queries + source * keys if source else 0
            read = sum(mechanism.span(length) + source for mechanism in c.mechanisms(layers))
            total += 6 * layers * uses + 12 * c.heads * c.depth * length * read
        return total

    def activation_bytes(self, compute: Compute, tensor: int) -> int:
        """An estimate of what the backward pass keeps, on one of `tensor` devices."""
        c = self.config
        size = 4 if compute.platform == "cpu" else compute.dtype.dtype.itemsize
        total = 0
        for layers, length, source in self.passes:
            scoring = kernels.Scoring(1.0, compute=dataclasses.replace(compute, attention="auto"))
            dense = kernels.choose((1, length, c.heads, c.depth), length, scoring)[0] == "dense"
            attentions = 2 if source else 1
            split = attentions * 2 * (c.heads + c.groups) * c.depth + (2 + c.gated) * c.hidden
            scores = 4 * c.heads * (length + source) if dense else 0
            layer = (attentions + 1) * (4 + size) * c.width + (size * split + scores) // tensor
            total += length * (layers * 4 * c.width + layer if compute.remat else layers * layer)
        return total


class RecurrentWork(Work):
    def flops(self) -> int:
        c, (encoder, decoder) = self.config, self.passes
        gates = GATES[c.recurrent or ""]
        matrices = encoder.length * encoder.layers * 1.5 * gates
        matrices += decoder.length * ((2 * decoder.layers + 1) * gates + 2)
        reading = 0 if c.alignment == "none" else 2 * decoder.source
        return int(6 * c.width * (matrices * c.width + decoder.length * (reading + self.outputs)))

    def activation_bytes(self, compute: Compute, tensor: int) -> int:
        """About a dozen vectors a cell, and for additive scores, one for each pair of tokens."""
        additive = self.config.alignment in ("bahdanau", "concat")
        vectors = sum(own.length * (12 * own.layers + additive * own.source) for own in self.passes)
        return 4 * self.config.width * vectors
