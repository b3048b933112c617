"""Several ways to compute the same attention, and the choice among them."""

import functools
import logging
from typing import Any

from transformer_jax.errors import UserError
from transformer_jax.hardware.compute import Compute
from transformer_jax.layers.attention.kernels import cudnn, cudnn_packed, self_test, splash
from transformer_jax.layers.attention.kernels.portable import (
    BLOCK,
    Heads,
    Scoring,
    blockwise,
    cached,
    dense,
)

__all__ = ["BLOCK", "Heads", "Scoring", "attend", "blockwise", "choose", "dense"]

log = logging.getLogger(__name__)

DENSE_LIMIT = 512
"""Up to this many queries, the whole square of scores is small, and faster than blocks."""
FUSED: dict[str, Any] = {"cudnn_packed": cudnn_packed, "cudnn": cudnn, "splash": splash}
"""Modules with `attend`, and with `obstacle`, which says why a call is not for them."""


def attend(query: Heads, key: Heads, value: Heads, scoring: Scoring) -> Heads:
    """Attention by the best kernel that can compute it."""
    if scoring.mask.visible is not None:
        return cached(query, key, value, scoring)
    if query.shape[1] == 1:
        return dense(query, key, value, scoring)[0]
    name, reason = choose(query, key, scoring)
    _announce(name, reason, is_training=scoring.dropout_key is not None)
    if name == "dense":
        return dense(query, key, value, scoring)[0]
    kernel = FUSED[name].attend if name in FUSED else blockwise
    return kernel(query, key, value, scoring)


@functools.cache
def _announce(name: str, reason: str, is_training: bool) -> None:
    usual = logging.INFO if is_training else logging.DEBUG
    level = logging.WARNING if "self-test" in reason else usual
    log.log(level, "Attention kernel: %s%s.", name, f" ({reason})" if reason else "")


def choose(query: Any, key: Any, scoring: Scoring) -> tuple[str, str]:
    """A kernel's name and, where it is not the platform's fused one, the reason.

    Only the shapes of the queries and keys are read.
    """
    compute = scoring.compute
    if compute.attention != "auto":
        is_fused = compute.attention in FUSED
        if is_fused and (why := _obstacle(compute.attention, query, key, scoring)):
            raise UserError(
                f"compute.attention={compute.attention} cannot be used: {why}. "
                "Change that, or set compute.attention=auto."
            )
        return compute.attention, "set by compute.attention"
    reason = "a CPU has no fused kernel"
    failures: list[str] = []
    for name in compute.platform.fused_attention:
        if not (why := _obstacle(name, query, key, scoring)):
            return name, "; ".join(failures)
        reason = f"not {name}: {why}"
        failures += [reason] * ("self-test" in why)
    return "dense" if query.shape[1] <= DENSE_LIMIT else "blockwise", reason


def _obstacle(name: str, query: Any, key: Any, scoring: Scoring) -> str | None:
    compute, kernel = scoring.compute, FUSED[name]
    if scoring.dropout_rate and scoring.dropout_key is not None:
        return "it has no dropout on attention weights (model.attention_dropout)"
    if scoring.bias is not None or scoring.by_distance is not None:
        return "this model adds a bias to its scores"
    if scoring.cap is not None:
        return "this model caps its scores (model.score_cap)"
    why: str | None = kernel.obstacle(query, key.shape[1], scoring)
    if why or not _on_a_real_device(compute):
        return why
    case = self_test.Case.of(query, key, scoring.mask)
    return self_test.failure(
        kernel.attend, case, Compute(compute.dtype, arithmetic=compute.arithmetic)
    )


def _on_a_real_device(compute: Compute) -> bool:
    return compute.target is None and compute.backend != "cpu"
