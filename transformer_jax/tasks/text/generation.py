"""Generation of text: from prompts to the engine's requests, and from its outputs to text."""

import bisect
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from transformer_jax.data.tokenizers.tokenizer import Tokenizer
from transformer_jax.inference.config import DecodeConfig
from transformer_jax.inference.requests import Output, Request
from transformer_jax.inference.session import run_requests
from transformer_jax.models.text import Decodable

Write = Callable[[str], Any]
OnText = Callable[[str], None]
"""Is called after each token, with all the generated text that can no longer change."""
SAMPLE_STRIDE = 0x9E3779B1
"""The samples of one input take numbers this far apart, which other inputs do not have."""


class Prompt(NamedTuple):
    """What one text is generated from."""

    ids: Sequence[int]
    """What the decoder reads first."""
    limit: int
    number: int
    source: np.ndarray | None = None
    is_continued: bool = False
    """Whether the output continues the prompt's text, rather than being a text of its own."""
    prefix: Output = Output([], [])
    """The last tokens of `ids`, if the output is made to begin with them."""


@dataclasses.dataclass(slots=True)
class Generation:
    """One generated text, with the tokens that its log-probability is summed over."""

    text: str
    ids: list[int]
    logprobs: list[float]
    before: Sequence[int] = ()
    """The ids that the text continues."""
    has_ended: bool = True
    """False if it reached the length limit."""
    was_stopped: bool = False
    """Whether it ends before one of `decode.stop`."""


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
    tokens = {"end_tokens": tuple(dict.fromkeys(ends)), "banned_tokens": banned}
    return decode.model_copy(update=tokens)


def generate_texts(
    model: Decodable,
    mesh: Mesh,
    tokenizer: Tokenizer,
    prompts: Sequence[Prompt],
    decode: DecodeConfig,
    on_text: OnText | None = None,
) -> list[list[Generation]]:
    """For each prompt, its `decode.n_best` best beams or samples. `on_text` follows the first."""
    samples = decode.n_best if decode.temperature else 1
    requests: list[Request] = []
    for prompt in prompts:
        config = decode
        if prompt.prefix.tokens:  # The output has its first token already.
            config = decode.replace(forced_first_token=None)
        for sample in range(samples):
            number = (prompt.number + sample * SAMPLE_STRIDE) % 2**32
            listener = None
            if decode.stop or (on_text and not requests):
                listener = _listener(tokenizer, prompt, decode, None if requests else on_text)
            requests.append(
                Request(prompt.ids, prompt.limit, config, number, prompt.source, listener)
            )
    run_requests(model, mesh, requests)
    counts_end = model.has_encoder
    return [
        [
            _generation(tokenizer, prompt, output, decode, counts_end)
            for request in requests[index * samples : (index + 1) * samples]
            for output in request.outputs
        ]
        for index, prompt in enumerate(prompts)
    ]


def text_after(tokenizer: Tokenizer, before: Sequence[int]) -> Callable[[Sequence[int]], str]:
    """Decodes ids after those before them, since some tokenizers drop a text's leading space."""
    if not before:
        return tokenizer.decode
    opening = tokenizer.decode(before)

    def decode(ids: Sequence[int]) -> str:
        whole = tokenizer.decode([*before, *ids])
        return whole[len(opening) :] if whole.startswith(opening) else tokenizer.decode(ids)

    return decode


def find_stop(text: str, stops: Sequence[str]) -> int | None:
    """Where the earliest of the stop strings begins."""
    return min((index for stop in stops if (index := text.find(stop)) >= 0), default=None)


def _generation(
    tokenizer: Tokenizer, prompt: Prompt, output: Output, decode: DecodeConfig, counts_end: bool
) -> Generation:
    """A language model's end token is left out of its score, as it is when a text is scored."""
    ids, logprobs = prompt.prefix.tokens + output.tokens, prompt.prefix.logprobs + output.logprobs
    before = prompt.ids if prompt.is_continued else ()
    text_of = text_after(tokenizer, before)
    has_ended = bool(output.tokens) and ids[-1] in (decode.end_tokens or ())
    text = text_of(ids[: len(ids) - has_ended])
    count, stop = len(ids) - (has_ended and not counts_end), None
    if decode.stop and (stop := find_stop(text, decode.stop)) is not None:
        text, has_ended = text[:stop], True
        count = bisect.bisect(range(count), False, key=lambda n: text_of(ids[:n]).startswith(text))
    return Generation(text, ids[:count], logprobs[:count], before, has_ended, stop is not None)


def _listener(
    tokenizer: Tokenizer, prompt: Prompt, decode: DecodeConfig, on_text: OnText | None
) -> Callable[[int], bool]:
    """Ends the output at a stop string, and passes on the text that is certain to stay."""
    text_of = text_after(tokenizer, prompt.ids if prompt.is_continued else ())
    ids = list(prompt.prefix.tokens)

    def on_token(token: int) -> bool:
        if token in (decode.end_tokens or ()):
            return False
        ids.append(token)
        text = text_of(ids)
        if find_stop(text, decode.stop) is not None:
            return True
        if on_text:
            # The last character may be incomplete, and a tokenizer that tidies spaces may still
            # join the last word to the one before it.
            stable = text.rpartition(" ")[0] if tokenizer.tidies else text.rstrip("\ufffd")
            on_text(_without_begun_stop(stable, decode.stop))
        return False

    return on_token


def _without_begun_stop(text: str, stops: Sequence[str]) -> str:
    """The text without its longest ending that could still grow into a stop string."""
    for start in range(max(len(text) - max(map(len, stops), default=0), 0), len(text)):
        if any(stop.startswith(text[start:]) for stop in stops):
            return text[:start]
    return text


def stream_text(generate: Callable[[OnText | None], list[dict[str, Any]]], write: Write) -> None:
    """Runs `generate` for one input, and writes each piece of text once it can no longer change."""
    written = ""

    def on_text(text: str) -> None:
        nonlocal written
        if text.startswith(written) and text != written:
            write(text[len(written) :])
            written = text

    (result,) = generate(on_text if jax.process_count() == 1 else None)
    write(result["text"][len(written) :])


def with_frame(tokenizer: Tokenizer, before: list[int], after: list[int]) -> Tokenizer:
    """The tokenizer, set to put these special tokens around a text when other libraries use it."""
    unchanged = (tokenizer.frame.before, tokenizer.frame.after) == (before, after)
    return tokenizer if unchanged else tokenizer.framed(before, after)
