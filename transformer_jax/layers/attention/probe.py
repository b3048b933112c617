"""Collects the attention weights of any model while it runs, for looking at them."""

import contextvars
from collections.abc import Callable
from typing import Any

from jaxtyping import Array, Float

from transformer_jax.utils.flax import nnx

Weights = Float[Array, "batch heads queries keys"]
_found: contextvars.ContextVar[list[tuple[nnx.Module, Weights]] | None] = contextvars.ContextVar(
    "attention weights", default=None
)


def is_on() -> bool:
    return _found.get() is not None


def record(module: nnx.Module, weights: Callable[[], Weights]) -> None:
    """The weights are computed only if someone is looking."""
    if (found := _found.get()) is not None:
        found.append((module, weights()))


def attention_weights(model: nnx.Module, run: Callable[[Any], object]) -> dict[str, list[Weights]]:
    """The weights that `run(model)` uses, layer by layer, as "encoder", "decoder" and "cross"."""
    found: list[tuple[nnx.Module, Weights]] = []
    token = _found.set(found)
    try:
        run(model)
    finally:
        _found.reset(token)
    paths = {id(module): path for path, module in nnx.iter_modules(model)}
    kinds: dict[str, list[Weights]] = {}
    for module, weights in found:
        path = paths[id(module)]
        own = "decoder" if "decoder" in path else "encoder"
        kinds.setdefault("cross" if "cross_attention" in path else own, []).append(weights)
    return kinds
