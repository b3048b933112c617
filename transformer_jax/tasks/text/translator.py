"""Translates and scores inputs with an encoder-decoder, part by part."""

import dataclasses
import functools
import itertools
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from jax.sharding import Mesh

from transformer_jax.data.tokenizers.spelling import spell
from transformer_jax.data.tokenizers.tokenizer import Tokenizer
from transformer_jax.errors import UserError
from transformer_jax.inference.config import DecodeConfig
from transformer_jax.inference.requests import Output
from transformer_jax.inference.scoring import Target, score_targets
from transformer_jax.models.recurrent import RecurrentEncoderDecoder
from transformer_jax.models.text import EncoderDecoder
from transformer_jax.tasks import attention_views
from transformer_jax.tasks.attention_views import View
from transformer_jax.tasks.base import Result
from transformer_jax.tasks.inputs import text_or_pair
from transformer_jax.tasks.text import generation, results
from transformer_jax.tasks.text.generation import Prompt
from transformer_jax.tasks.text.languages import Openings
from transformer_jax.tasks.text.translation_parts import Splitter, target_sentences

log = logging.getLogger(__name__)

Seq2Seq = EncoderDecoder | RecurrentEncoderDecoder


@dataclasses.dataclass(frozen=True)
class Translator:
    """A model with the settings of one call."""

    model: Seq2Seq
    mesh: Mesh
    tokenizer: Tokenizer
    context: int
    decode: DecodeConfig
    openings: Openings
    splitter: Splitter
    default_limit: Callable[[int], int]
    """The most new tokens for a source of some length, if the settings give no limit."""

    def translate(
        self, inputs: Mapping[int, Any], on_text: generation.OnText | None = None
    ) -> list[Result]:
        """Splits each input into parts, translates all the parts together, and joins them again.

        An input is a text, or a pair of a text and the start of its translation.
        """
        decode, tokenizer = self.decode, self.tokenizer
        pairs = {number: text_or_pair(number, item) for number, item in inputs.items()}
        split = self.splitter.prepare({number: text for number, (text, _) in pairs.items()})
        prompts: list[Prompt] = []
        prefixes: dict[int, str] = {}
        for (number, (_, prefix)), (parts, _) in zip(pairs.items(), split, strict=True):
            if parts and (prefix := prefix or decode.target_prefix) and prefix.strip():
                starts = target_sentences(prefix.removeprefix(parts[0].before), len(parts))
                prefixes |= enumerate(map(self.splitter.as_output, parts, starts), len(prompts))
            prompts += [self._prompt(number, part.ids) for part in parts]
        if prefixes:
            prompts = self._with_prefixes(prompts, prefixes)
        outputs = generation.generate_texts(
            self.model,
            self.mesh,
            tokenizer,
            prompts,
            decode,
            on_text and (lambda text: on_text(self.splitter.stable_text(split[0], text))),
        )

        unfinished = sum(not best.has_ended for best, *_ in outputs)
        if unfinished and not (decode.max_new_tokens or decode.max_length):
            log.warning("%d output(s) did not end, and stop at the length limit.", unfinished)
        remaining, translated = iter(outputs), []
        for document in split:
            own = [next(remaining) for _ in document.parts]
            restore = functools.partial(self.splitter.restore, document)
            translated.append(results.generated(tokenizer, own, decode, restore))
        return translated

    def _source(self, ids: Sequence[int]) -> list[int]:
        return [*self.openings.source, *ids, self.tokenizer.end]

    def _prompt(self, number: int, ids: Sequence[int]) -> Prompt:
        source = np.array(self._source(ids))
        limit = min(self.decode.limit(1, self.default_limit(len(source))), self.context)
        return Prompt([self.tokenizer.start], limit, number, source)

    def _with_prefixes(self, prompts: list[Prompt], prefixes: Mapping[int, str]) -> list[Prompt]:
        """The prompts, of which those at some indices go on with a given text, which is scored."""
        prompts, targets = list(prompts), []
        encoded = self.tokenizer.for_targets().encode_batch(prefixes.values())
        for index, ids in zip(prefixes, encoded, strict=True):
            prompt, ids = prompts[index], [*self.openings.target, *ids]
            if len(ids) >= self.context:
                raise UserError(
                    f"The prefix of input {prompt.number + 1} fills model.context={self.context}. "
                    "Shorten it."
                )
            targets.append(Target(prompt.ids, ids, np.asarray(prompt.source).tolist()))
        found = zip(prefixes, targets, score_targets(self.model, self.mesh, targets), strict=True)
        for index, (start, tokens, _), logprobs in found:
            limit = self.decode.limit(1 + len(tokens), prompts[index].limit)
            prompts[index] = prompts[index]._replace(
                ids=[*start, *tokens],
                limit=min(limit, self.context - len(tokens)),
                prefix=Output(list(tokens), logprobs),
            )
        return prompts

    def score(self, inputs: Mapping[int, Any]) -> list[Result]:
        """A target is scored with its end token, and by sentence if it is translated that way."""
        tokenizer, texts, translations = self.tokenizer, {}, []
        for number, item in inputs.items():
            texts[number], translation = text_or_pair(number, item)
            if translation is None:
                raise UserError(
                    f"Input {number + 1} has no target. Give a source, a tab and its target, or in "
                    "Python, a pair."
                )
            translations.append(translation)
        split = self.splitter.prepare(texts)
        aligned = list(map(self.splitter.aligned, texts, texts.values(), split, translations))
        flat = list(itertools.chain.from_iterable(aligned))
        encoded = tokenizer.for_targets().encode_batch(translation for _, translation in flat)
        opening = self.openings.target
        targets = [
            Target([tokenizer.start], [*opening, *ids, tokenizer.end], self._source(source))
            for (source, _), ids in zip(flat, encoded, strict=True)
        ]
        if too_long := sum(len(target.tokens) > self.context for target in targets):
            message = "%d target(s) exceed model.context=%d, and are read through a sliding window."
            log.warning(message, too_long, self.context)
        found = zip(targets, score_targets(self.model, self.mesh, targets), strict=True)
        scores = (generation.Generation("", list(x.tokens), logprobs) for x, logprobs in found)
        return [results.scored(tokenizer, [next(scores) for _ in x], self.decode) for x in aligned]

    def attention(self, text: str) -> list[View]:
        """Each row of cross-attention is labelled with the token that it predicted."""
        model, tokenizer = self.model, self.tokenizer
        source = self._source(ids := tokenizer.encode(text))
        attention_views.check_length(len(source), self.context)
        # The decoder reads at least the start token, so there is always one row to label.
        prompt, decode = self._prompt(0, ids), self.decode.replace(stop=())
        prompt = prompt._replace(limit=min(max(prompt.limit, 1), attention_views.MAX_TOKENS))
        output = generation.generate_texts(model, self.mesh, tokenizer, [prompt], decode)[0][0].ids
        decoder_input = [tokenizer.start, *output[:-1]]
        weights = attention_views.weights_of_one(model, [source, decoder_input])
        read, fed, predicted = (spell(tokenizer, ids) for ids in (source, decoder_input, output))
        return attention_views.labelled(
            weights, encoder=(read, read), decoder=(fed, fed), cross=(predicted, read)
        )
