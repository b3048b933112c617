"""A model's attention on one input, with names for its rows and columns."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float, UInt8

from transformer_jax.data.tokenizers.spelling import Spelled
from transformer_jax.errors import UserError
from transformer_jax.layers.attention import probe

MOST_TOKENS = 600


class Patches(NamedTuple):
    """A picture, whose patches are a view's last keys, row by row."""

    pixels: UInt8[np.ndarray, "height width 3"]
    rows: int
    columns: int


class View(NamedTuple):
    name: str
    """`encoder`, `decoder` or `cross`."""
    queries: list[str]
    keys: list[str]
    weights: Float[np.ndarray, "layers heads queries keys"]
    patches: Patches | None = None
    first_layer: int = 0


def check_length(tokens: int, context: int) -> None:
    if tokens > (most := min(context, MOST_TOKENS)):
        raise UserError(
            f"The input has {tokens} tokens, and at most {most} can be shown. Shorten it."
        )


def weights_of_one(
    model: Any, inputs: Sequence[Any], run: Callable[..., Any] | None = None, skipped: str = ""
) -> dict[str, list[np.ndarray]]:
    """Each layer's weights when `run(model, *inputs)`, or else the model, gets a batch of one."""

    def look(model: Any, batch: Any) -> Any:
        kinds = probe.attention_weights(model, lambda m: run(m, *batch) if run else m(*batch))
        return {name: layers for name, layers in kinds.items() if name != skipped}

    found = jax.device_get(jax.jit(look)(model, [np.asarray(x)[None] for x in inputs]))
    if not found:
        raise UserError("This model has no attention to show. Choose one that has.")
    return dict(found)


def labelled(
    weights: Mapping[str, Sequence[np.ndarray]], **sides: tuple[Spelled, Spelled]
) -> list[View]:
    """Given each view's queries and keys. Tokens that share a label share a row and a column."""
    views = []
    for name, (queries, keys) in sides.items():
        if name in weights:
            layers = np.add.reduceat(np.concatenate(weights[name]), keys.firsts, axis=3)
            sizes = np.diff([*queries.firsts, layers.shape[2]]).astype(np.float32)
            layers = np.add.reduceat(layers, queries.firsts, axis=2) / sizes[:, None]
            views.append(View(name, queries.labels, keys.labels, layers))
    return views
