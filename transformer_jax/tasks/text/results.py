"""The results of generating and of scoring, as `predict --json` and `score --json` print them."""

import heapq
import itertools
from collections.abc import Callable, Sequence

from transformer_jax.data.tokenizers.tokenizer import Tokenizer
from transformer_jax.inference.config import DecodeConfig
from transformer_jax.tasks.base import Result
from transformer_jax.tasks.text.generation import Generation, find_stop, text_after

Join = Callable[[list[str]], str]
"""Makes one text of the outputs for an input's parts, or for the first few of them."""


def generated(
    tokenizer: Tokenizer,
    parts: Sequence[Sequence[Generation]],
    decode: DecodeConfig,
    join: Join = "".join,
) -> Result:
    """The result for one input, from the alternatives for each of its parts, such as sentences."""
    if decode.n_best == 1:
        return _joined(tokenizer, [part[0] for part in parts], decode, join)
    choices = list(zip(*parts, strict=True)) if decode.temperature else _best(parts, decode)
    alternatives = [_joined(tokenizer, choice, decode, join) for choice in choices or [()]]
    return alternatives[0] | {"alternatives": alternatives}


def scored(tokenizer: Tokenizer, parts: Sequence[Generation], decode: DecodeConfig) -> Result:
    """The result for one given text. Without parts, it could not be scored."""
    logprobs = [logprob for part in parts for logprob in part.logprobs]
    result: Result = {"logprob": sum(logprobs, 0.0) if parts else None, "tokens": len(logprobs)}
    if decode.token_logprobs:
        result["token_logprobs"] = _tokens(tokenizer, parts)
    return result


def _joined(
    tokenizer: Tokenizer, parts: Sequence[Generation], decode: DecodeConfig, join: Join
) -> Result:
    texts = [part.text for part in parts]
    text = join(texts)
    if decode.stop and len(parts) > 1:  # A stop string ends the whole output, and may span parts.
        count = next((i + 1 for i, part in enumerate(parts) if part.was_stopped), len(parts))
        text = join(texts[:count])
        text = text[: find_stop(text, decode.stop)]
        while count > 1 and len(join(texts[: count - 1])) >= len(text):
            count -= 1
        parts = parts[:count]
    result: Result = {"text": text, "logprob": sum((sum(part.logprobs) for part in parts), 0.0)}
    if decode.token_logprobs:
        result["tokens"] = _tokens(tokenizer, parts)
    return result


def _best(
    parts: Sequence[Sequence[Generation]], decode: DecodeConfig
) -> list[tuple[Generation, ...]]:
    """The choices of one beam for each part whose scores have the highest sums."""
    best: list[tuple[float, tuple[Generation, ...]]] = [(0.0, ())]
    for beams in parts:
        scores = [sum(x.logprobs) / max(len(x.ids), 1) ** decode.length_penalty for x in beams]
        # The search's own order stands, since it also knows of penalties and forced tokens.
        ranked = list(zip(itertools.accumulate(scores, min), beams, strict=True))
        longer = ((total + score, chosen, x) for total, chosen in best for score, x in ranked)
        kept = heapq.nlargest(decode.n_best, longer, key=lambda choice: choice[0])
        best = [(total, (*chosen, x)) for total, chosen, x in kept]
    return [chosen for _, chosen in best]


def _tokens(tokenizer: Tokenizer, parts: Sequence[Generation]) -> list[Result]:
    """Each token as the text that it adds. A character goes to the token that completes it."""
    special = {token: name for name, token in tokenizer.special.items()}
    tokens = []
    for part in parts:
        text_of, shown = text_after(tokenizer, part.before), 0
        for count, (token, logprob) in enumerate(zip(part.ids, part.logprobs, strict=True), 1):
            text = text_of(part.ids[:count])
            text = text if count == len(part.ids) else text.rstrip("\ufffd")
            tokens.append({"token": text[shown:] + special.get(token, ""), "logprob": logprob})
            shown = max(shown, len(text))
    return tokens
