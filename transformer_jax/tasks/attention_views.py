"""A model's attention on one input, with names for its rows and columns."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float, UInt8

from transformer_jax.data.tokenizers.spelling import Spelled
from transformer_jax.errors import UserError
from transformer_jax.layers.attention import probe
from transformer_jax.utils.flax import nnx

MAX_TOKENS = 600


class Patches(NamedTuple):
    """The picture behind a view. The view's last keys are its patches, row by row."""

    pixels: UInt8[np.ndarray, "height width 3"]
    rows: int
    columns: int


class View(NamedTuple):
    """The weights of one kind of attention, with a label for each query and key."""

    name: str
    """`encoder`, `decoder` or `cross`."""
    queries: list[str]
    keys: list[str]
    weights: Float[np.ndarray, "layers heads queries keys"]
    patches: Patches | None = None
    first_layer: int = 0


def check_length(tokens: int, context: int) -> None:
    if tokens > (limit := min(context, MAX_TOKENS)):
        raise UserError(
            f"The input has {tokens} tokens, and at most {limit} can be shown. Shorten it."
        )


def weights_of_one(
    model: nnx.Module,
    inputs: Sequence[Any],
    run: Callable[..., Any] | None = None,
    skipped: str = "",
) -> dict[str, list[np.ndarray]]:
    """Each layer's attention weights on a batch of one, by view, apart from the `skipped` view.

    The model is called with `inputs`, unless `run(model, *inputs)` is to call it.
    """

    def collect(model: nnx.Module, batch: Any) -> Any:
        views = probe.attention_weights(model, lambda m: run(m, *batch) if run else m(*batch))
        return {name: layers for name, layers in views.items() if name != skipped}

    weights = jax.device_get(jax.jit(collect)(model, [np.asarray(x)[None] for x in inputs]))
    if not weights:
        raise UserError("This model has no attention to show. Choose one that has.")
    return dict(weights)


def labelled(
    weights: Mapping[str, Sequence[np.ndarray]], **sides: tuple[Spelled, Spelled]
) -> list[View]:
    """Labels each view's queries and keys. Tokens that spell one character are merged."""
    views = []
    for name, (queries, keys) in sides.items():
        if name in weights:
            layers = np.add.reduceat(np.concatenate(weights[name]), keys.firsts, axis=3)
            sizes = np.diff([*queries.firsts, layers.shape[2]]).astype(np.float32)
            layers = np.add.reduceat(layers, queries.firsts, axis=2) / sizes[:, None]
            views.append(View(name, queries.labels, keys.labels, layers))
    return views
