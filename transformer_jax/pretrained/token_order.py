"""Renumbers the pad token, for an export to a family that expects it at a fixed id."""

import json

import numpy as np

from transformer_jax.data.tokenizers.tokenizer import Tokenizer
from transformer_jax.errors import UserError
from transformer_jax.inference.config import DecodeConfig
from transformer_jax.models.blueprint import Weights

BY_TOKEN = ("embedding.table", "output.table", "output_bias")
"""The weights that have a row for each token."""


def with_padding_at(
    new: int, tokenizer: Tokenizer, weights: Weights, decode: DecodeConfig
) -> tuple[Tokenizer, Weights, DecodeConfig]:
    """The same model, in which the pad token has changed ids with the token that had id `new`."""
    if (old := tokenizer.role("pad_token")) == new:
        return tokenizer, weights, decode
    if old is None:
        raise UserError("This export needs a tokenizer with a pad token. Train with one that has.")

    def moved(token: int) -> int:
        return {old: new, new: old}.get(token, token)

    spec = json.loads(tokenizer.description)
    pieces = spec["model"]["vocab"]
    if isinstance(pieces, dict):
        spec["model"]["vocab"] = {piece: moved(token) for piece, token in pieces.items()}
    elif old < len(pieces):
        spec["model"]["vocab"] = [pieces[moved(token)] for token in range(len(pieces))]
    else:
        raise UserError("This export needs a tokenizer whose pad token is in its vocabulary.")
    if spec["model"].get("unk_id") is not None:
        spec["model"]["unk_id"] = moved(spec["model"]["unk_id"])
    added = (token | {"id": moved(token["id"])} for token in spec["added_tokens"])
    spec["added_tokens"] = sorted(added, key=lambda token: token["id"])
    before, after = (
        list(map(moved, ids)) for ids in (tokenizer.frame.before, tokenizer.frame.after)
    )
    tokenizer = Tokenizer(json.dumps(spec), tokenizer.settings).framed(before, after)

    order = np.array(list(map(moved, range(len(weights[BY_TOKEN[0]])))))
    weights = weights | {name: weights[name][order] for name in BY_TOKEN if name in weights}
    lists = ("end_tokens", "banned_tokens", "banned_first_tokens")
    changes = {name: sorted(map(moved, ids)) for name in lists if (ids := getattr(decode, name))}
    forced = {name: getattr(decode, name) for name in ("forced_first_token", "forced_last_token")}
    forced = {name: moved(token) for name, token in forced.items() if token is not None}
    return tokenizer, weights, decode.replace(**changes, **forced)
