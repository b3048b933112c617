"""Generation of text: special tokens, outputs beyond the context, and streaming."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax.sharding import Mesh

from transformer_jax.data.tokenizers.tokenizer import Tokenizer
from transformer_jax.inference.config import DecodeConfig
from transformer_jax.inference.generate import Listener, Past, generate_all
from transformer_jax.models.text import LanguageModel

OnText = Callable[[str], None]
"""Is called after each token, with all the text that has been generated so far."""
WINDOW_STEPS = 8
"""Once the context is full, the window slides by an eighth of it at a time."""


def with_special_tokens(
    decode: DecodeConfig, tokenizer: Tokenizer, fine_tuned: bool, extra_ends: Sequence[int] = ()
) -> DecodeConfig:
    """Fills in the end tokens, and bans the other special tokens, unless the settings name some."""
    ends = [*(decode.end_tokens or [tokenizer.end]), *extra_ends]
    if fine_tuned:  # Training taught it the tokenizer's end token, whichever it had before.
        ends.append(tokenizer.end)
    banned = decode.banned_tokens
    if banned is None:
        banned = tuple(sorted(set(tokenizer.special.values()) - set(ends)))
    return decode.replace(end_tokens=tuple(dict.fromkeys(ends)), banned_tokens=banned)


def has_ended(ids: Sequence[int], decode: DecodeConfig) -> bool:
    return bool(ids) and ids[-1] in (decode.end_tokens or ())


def output_text(
    tokenizer: Tokenizer, ids: Sequence[int], decode: DecodeConfig, prompt: Sequence[int] = ()
) -> str:
    """Decodes the ids after their prompt, since some tokenizers drop a text's leading space."""
    ids = ids[:-1] if has_ended(ids, decode) else ids
    before, whole = tokenizer.decode(prompt), tokenizer.decode([*prompt, *ids])
    return whole[len(before) :] if whole.startswith(before) else tokenizer.decode(ids)


def token_listener(
    on_text: OnText | None, tokenizer: Tokenizer, decode: DecodeConfig, prompt: Sequence[int] = ()
) -> Listener | None:
    """Turns a callback for text into one for each new token."""
    if on_text is None:
        return None
    ids: list[int] = []

    def on_token(token: int) -> None:
        ids.append(token)
        on_text(output_text(tokenizer, ids, decode, prompt))

    return on_token


def stream_text(
    generate: Callable[[OnText | None], list[str]],
    tokenizer: Tokenizer,
    write: Callable[[str], Any],
) -> None:
    """Runs `generate` for one input, and writes each piece of text once it can no longer change."""
    written = ""

    def on_text(text: str) -> None:
        nonlocal written
        # The last character may be incomplete, and a tokenizer that tidies spaces may still join
        # the last word to the one before it.
        stable = text.rpartition(" ")[0] if tokenizer.tidies else text.rstrip("\ufffd")
        if stable.startswith(written) and stable != written:
            write(stable[len(written) :])
            written = stable

    (text,) = generate(on_text if jax.process_count() == 1 else None)
    write(text[len(written) :])


def continue_prompts(
    model: LanguageModel,
    mesh: Mesh,
    prompts: Mapping[int, list[int]],
    limits: Mapping[int, int],
    decode: DecodeConfig,
    listener: Listener | None = None,
) -> dict[int, list[int]]:
    """The new ids for each numbered prompt. Past the context, the model reads a sliding window."""
    context = model.config.context
    outputs: dict[int, list[int]] = {number: [] for number in prompts}
    while active := [
        n for n, ids in outputs.items() if len(ids) < limits[n] and not has_ended(ids, decode)
    ]:
        pasts = [Past(prompts[n] + outputs[n], len(outputs[n]), limits[n]) for n in active]
        windows = [_window(past, context) for past in pasts]
        window_limits = [
            min(past.remaining, context + 1 - len(window))
            for past, window in zip(pasts, windows, strict=True)
        ]
        generated = generate_all(
            model, mesh, windows, window_limits, active, 0, decode, listener, pasts=pasts
        )
        for number, ids in zip(active, generated, strict=True):
            outputs[number] += ids
        decode = decode.replace(seed=(decode.seed + 1_000_003) % 2**31)  # New noise each window.
    return outputs


def _window(past: Past, context: int) -> list[int]:
    """As much of the end of a sequence as leaves space in the context for the next tokens."""
    if len(past.ids) <= context:
        return past.ids
    step = min(past.remaining, max(context // WINDOW_STEPS, 1))
    return past.ids[step - 1 - context :]


def with_frame(tokenizer: Tokenizer, before: list[int], after: list[int]) -> Tokenizer:
    """The tokenizer, set to put these special tokens around a text when other libraries use it."""
    unchanged = (tokenizer.frame.before, tokenizer.frame.after) == (before, after)
    return tokenizer if unchanged else tokenizer.framed(before, after)
