"""Texts as an encoder reads them: between its special tokens, and within its context."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from transformer_jax.data.tokenizers.spelling import spell
from transformer_jax.data.tokenizers.tokenizer import Tokenizer
from transformer_jax.inference.batching import Input
from transformer_jax.models.encoder import TextEncoder
from transformer_jax.tasks import attention_views
from transformer_jax.tasks.attention_views import View
from transformer_jax.tasks.inputs import texts_of

log = logging.getLogger(__name__)


def max_text_length(tokenizer: Tokenizer, context: int, texts: int = 1) -> int:
    """How many tokens of one text, or of a pair, fit the context beside the special tokens."""
    return max(context - len(tokenizer.frame(*[[]] * texts)[0]), texts)


def frame_texts(
    tokenizer: Tokenizer, context: int, items: Mapping[int, Sequence[str]]
) -> list[Input]:
    """The `ids` and `types` of each numbered text or pair, truncated to the context."""
    encoded = iter(tokenizer.encode_batch(text for item in items.values() for text in item))
    rows: list[Input] = []
    truncated = []
    for number, item in items.items():
        parts = [next(encoded) for _ in item]
        max_length = max_text_length(tokenizer, context, len(parts))
        if sum(map(len, parts)) > max_length:
            truncated.append(number + 1)
            for part in sorted(parts, key=len):
                others = sum(len(other) for other in parts if other is not part)
                del part[max(max_length - others, max_length // len(parts)) :]
        ids, types = tokenizer.frame(*parts)
        # A tokenizer that adds no special tokens leaves nothing of an empty text.
        rows.append({"ids": ids or [tokenizer.end], "types": types or [0]})
    if truncated:
        message = "%d input(s), first number %d, are cut to model.context=%d tokens."
        log.warning(message, len(truncated), truncated[0], context)
    return rows


def attention_on_text(model: TextEncoder, tokenizer: Tokenizer, text: Any) -> list[View]:
    """The text may be a pair: a tuple, or two texts with a tab between them."""
    parts = text if isinstance(text, tuple) else texts_of({0: text})[0].split("\t", 1)
    return attention_on_ids(model, tokenizer, tokenizer.encode_batch(parts))


def attention_on_ids(
    model: TextEncoder, tokenizer: Tokenizer, parts: Sequence[list[int]]
) -> list[View]:
    ids, types = tokenizer.frame(*parts)
    attention_views.check_length(len(ids), model.config.context)
    tokens, inputs = spell(tokenizer, ids), [ids, np.ones_like(ids), types]
    weights = attention_views.weights_of_one(model, inputs, TextEncoder.hidden)
    is_shifted = model.config.backbone == "encoder-decoder"
    read = spell(tokenizer, ids[-1:] + ids[:-1]) if is_shifted else tokens
    return attention_views.labelled(
        weights, encoder=(tokens, tokens), decoder=(read, read), cross=(read, tokens)
    )
