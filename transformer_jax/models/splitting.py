"""Checks that a model can be split as a mesh asks."""

import math
from collections.abc import Mapping

from transformer_jax.errors import UserError
from transformer_jax.models import own_parts
from transformer_jax.models.config import ModelConfig
from transformer_jax.sharding import divisors

TOKEN_BODIES = ("decoder", "item decoder", "encoder", "encoder-decoder")
"""The kinds of model whose length `mesh.context` can split."""


def check_splits(model: ModelConfig, body: str, mesh: Mapping[str, int], training: bool) -> None:
    """`mesh` has the size of each axis, and `body` is the task's kind of model."""
    if mesh["context"] > 1 and (why := _unsplit_length(model, body)):
        raise UserError(f"mesh.context cannot split {why}. Leave mesh.context out.")
    if mesh["expert"] > 1 and not model.experts:
        raise UserError("This model has no experts to split. Leave mesh.expert out.")
    kv_heads = "model.kv_heads" if model.kv_heads else "model.heads"
    length = "model.train_length" if model.row_length < model.context else "model.context"
    for axes, what, number in (
        (["tensor"], kv_heads, model.num_kv_heads),
        (["tensor"], "model.feed_forward", 0 if model.experts else model.feed_forward_width),
        (["expert", "tensor"], "model.experts", model.experts),
        (["context", "tensor"], "model.heads", model.heads),
        (["context"], length, model.row_length if training else 0),
        (["fsdp", "context"], "model.width", model.width),
    ):
        axes = [axis for axis in axes if mesh[axis] > 1]
        if number % (parts := math.prod(mesh[axis] for axis in axes)):
            named, devices = " times ".join(f"mesh.{x}" for x in axes), math.prod(mesh.values())
            raise UserError(
                f"{named}={parts} does not divide {what}={number}. "
                f"On {devices} devices {named} can be {divisors(math.gcd(number, devices))}."
            )


def _unsplit_length(model: ModelConfig, body: str) -> str | None:
    if body not in TOKEN_BODIES:
        return f"the input of a {body}, only rows of tokens"
    if model.recurrent:
        return f"model.recurrent={model.recurrent}, which reads one token after another"
    own = own_parts.MIXERS.keys() & model.attention.split(",")
    return f"model.attention={min(own)}, a mixer that has no heads to share out" if own else None
