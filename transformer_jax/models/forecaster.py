"""A patch encoder for one series at a time, after PatchTST (Nie et al., 2023)."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from transformer_jax.hardware.compute import DEFAULT, Compute
from transformer_jax.layers.dropout import Key, dropout, split
from transformer_jax.layers.linear import Linear
from transformer_jax.layers.parameters import Role
from transformer_jax.layers.positions import LearnedPositions
from transformer_jax.models.config import ModelConfig
from transformer_jax.models.cost import Pass, Work
from transformer_jax.models.settings import UsedSettings, stack_settings, uses
from transformer_jax.models.stack import Stack, positions_of
from transformer_jax.utils.flax import nnx

QUANTILES = (0.1, 0.25, 0.5, 0.75, 0.9)


def patch_steps(config: ModelConfig) -> Int[np.ndarray, "patches size"]:
    """The time steps of each patch. Patches overlap by half, and end with the latest step."""
    size = min(config.patch_size, config.context)
    starts = np.arange(config.context - size, -1, -max(size // 2, 1))[::-1]
    return starts[:, None] + np.arange(size)


class Forecaster(nnx.Module):
    """Predicts quantiles of a series' next `horizon` steps from its last `context` steps.

    Each input is standardised by its mean and deviation, so level and unit do not matter.

    Example:
        forecaster = tj.Forecaster(shape.replace(context=32, patch_size=8, horizon=6), rngs=rngs)
        quantiles = forecaster(jnp.ones((2, 32)))  # [2, 6, 5]
    """

    def __init__(self, config: ModelConfig, *, rngs: nnx.Rngs, compute: Compute = DEFAULT) -> None:
        (patches, size), width = patch_steps(config).shape, config.width
        self.encoder_stem = nnx.Dict(
            patches=Linear(size, width, role=Role.MATRIX, rngs=rngs),
            places=LearnedPositions(patches, width, rngs=rngs),
        )
        self.encoder = Stack(config, compute=compute, rngs=rngs)
        outputs = config.horizon * len(QUANTILES)
        self.forecast = Linear(
            patches * width, outputs, zero=True, role=Role.MATRIX, compute=compute, rngs=rngs
        )
        self.config = config

    def __call__(
        self, past: Float[Array, "batch context"], *, dropout_key: Key = None
    ) -> Float[Array, "batch horizon quantiles"]:
        """Returns the quantiles of each coming step.

        Args:
            past: Each series' last `context` values.
        """
        keys, stem, rate = split(dropout_key, 3), self.encoder_stem, self.config.dropout
        mean, deviation = past.mean(axis=1, keepdims=True), past.std(axis=1, keepdims=True) + 1e-5
        x = stem.patches(((past - mean) / deviation)[:, patch_steps(self.config)])
        x = self.encoder(
            dropout(x + stem.places(positions_of(x, None)), rate, keys[0]), dropout_key=keys[1]
        )
        x = dropout(x.reshape(len(x), -1), rate, keys[2]) * x.shape[1] ** -0.5
        raw = self.forecast(x).astype(jnp.float32).reshape(len(x), self.config.horizon, -1)
        # The median, and positive steps outwards from it, so that no quantile crosses another.
        below, above = (jnp.cumsum(jax.nn.softplus(raw[..., at : at + 2]), -1) for at in (1, 3))
        quantiles = raw[..., :1] + jnp.concatenate([-below[..., ::-1], 0 * raw[..., :1], above], -1)
        return quantiles * deviation[..., None] + mean[..., None]

    @staticmethod
    def settings(config: ModelConfig) -> UsedSettings:
        return stack_settings(config) | uses("context horizon patch_size")

    @staticmethod
    def work(config: ModelConfig) -> Work:
        passes = (Pass(config.layers, len(patch_steps(config))),)
        return Work(config, config.horizon * len(QUANTILES), passes)
