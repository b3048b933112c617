"""Fits the context to examples that must be read whole, and decides which of them are left out."""

import logging
import math

import numpy as np
from jaxtyping import Bool

from transformer_jax.data.pipeline.store import Numbers
from transformer_jax.errors import UserError
from transformer_jax.inference.batching import power_of_two
from transformer_jax.models.config import ModelConfig

log = logging.getLogger(__name__)


def fitted_context(model: ModelConfig, lengths: Numbers) -> int:
    """A context that holds every example that `model.max_context` allows."""
    limit = model.max_context or 0
    longest = int(lengths[lengths <= limit].max(initial=0))
    if longest <= model.context:
        return model.context
    context = min(power_of_two(longest), limit)
    log.info("Using model.context=%d, as the longest example has %d tokens.", context, longest)
    return context


def too_long_advice(model: ModelConfig, longest: int) -> str:
    if model.pretrained and model.positions == "learned":
        return "Shorten them, or set model.context as high as the model allows"
    return f"Set model.context={longest} to train on them"


def check_skipped(
    skipped: Bool[np.ndarray, "examples"], max_skipped: float, reason: str, advice: str
) -> None:
    """Refuses to leave out more examples than the user allows, and reports any that are."""
    count, total = int(skipped.sum()), len(skipped)
    if count == total:
        raise UserError(f"All {total:,} example(s) {reason}. {advice}.")
    if count > max_skipped * total:
        raise UserError(
            f"{count:,} of {total:,} examples {reason}. {advice}, or leave them out with "
            f"data.max_skipped={math.ceil(100 * count / total) / 100:g}."
        )
    if count:
        log.warning("%s example(s) %s, and are skipped in training.", f"{count:,}", reason)
