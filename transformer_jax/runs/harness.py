"""A language model as a model of lm-eval. Importing this needs the extra `harness`."""

import json
import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from transformer_jax.data.pipeline import chat
from transformer_jax.errors import UserError
from transformer_jax.inference.config import DecodeConfig
from transformer_jax.inference.continuations import score_continuations
from transformer_jax.inference.session import Session
from transformer_jax.runs.predictor import Predictor
from transformer_jax.tasks.text import generation
from transformer_jax.tasks.text.language_model import LanguageModelling
from transformer_jax.utils import extras

TemplateLM: Any = extras.need("lm_eval.api.model", "harness").TemplateLM
NAME = "transformer-jax"
RENAMED = {"num_beams": "beams", "max_gen_toks": "max_new_tokens", "until": "stop"}
"""Our names for lm-eval's options of generation."""


class HarnessModel(TemplateLM):
    """Answers lm-eval's requests as its own model for transformers does."""

    def __init__(self, predictor: Predictor) -> None:
        super().__init__()
        if not isinstance(predictor.task, LanguageModelling):
            raise UserError(
                f"lm-eval needs a language model, and {predictor.origin.path} is a model for "
                f"{predictor.task.name}."
            )
        self._predictor, self._task = predictor, predictor.task
        self._tokenizer, self._samples = predictor.task.tokenizer, 0
        self._has_templated = False

    @property
    def eot_token_id(self) -> int:
        return self._tokenizer.end

    @property
    def prefix_token_id(self) -> int:
        return self._tokenizer.start

    @property
    def max_length(self) -> int:
        return self._task.context

    @property
    def tokenizer_name(self) -> str:
        return self._predictor.origin.path.replace("/", "__")

    def tok_encode(
        self, string: str, add_special_tokens: bool | None = None, **_: Any
    ) -> list[int]:
        """A text that a template has made has its special tokens already."""
        if self._has_templated:
            return self._tokenizer.encode_marked(string)
        ids, start = self._tokenizer.encode(string), self._task.start_ids
        return ids if add_special_tokens is False or ids[:1] == start else start + ids

    def apply_chat_template(
        self, chat_history: chat.Messages, add_generation_prompt: bool = True
    ) -> str:
        self._has_templated = True
        text = chat.render(self._tokenizer, chat_history, add_generation_prompt)
        if add_generation_prompt:
            return text
        last = chat_history[-1]["content"].strip()  # The last turn is left open, to be continued.
        return text[: text.rindex(last) + len(last)]

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        return chat.template_source(self._tokenizer) if chat_template else None

    def _loglikelihood_tokens(self, requests: Sequence[Any], **_: Any) -> list[tuple[float, bool]]:
        pairs = [(prompt or [self.prefix_token_id], scored) for _, prompt, scored in requests]
        found = score_continuations(self._predictor.model, self._predictor.mesh, pairs)
        return [(x.logprob, x.is_greedy) for x in found]

    def loglikelihood_rolling(self, requests: Sequence[Any], **_: Any) -> list[float]:
        texts: list[Any] = [(None, [], self.tok_encode(request.args[0])) for request in requests]
        return [logprob for logprob, _ in self._loglikelihood_tokens(texts)]

    def generate_until(self, requests: Sequence[Any], **_: Any) -> list[str]:
        by_options = defaultdict(list)
        for index, request in enumerate(requests):
            by_options[json.dumps(request.args[1], sort_keys=True)].append(index)
        texts: dict[int, str] = {}
        for indices in by_options.values():
            decode = self._decode(requests[indices[0]].args[1])
            contexts = [requests[index].args[0] for index in indices]
            texts.update(zip(indices, self._generate(contexts, decode), strict=True))
        return [texts[index] for index in range(len(requests))]

    def _decode(self, options: Mapping[str, Any]) -> DecodeConfig:
        from lm_eval.models.utils import normalize_gen_kwargs

        given = {RENAMED.get(key, key): x for key, x in normalize_gen_kwargs(dict(options)).items()}
        given["stop"] = tuple(filter(None, given["stop"]))
        given["temperature"] = given.get("temperature", 1.0) if given.pop("do_sample") else 0.0
        decode = self._predictor.config.decode.updated(**given)
        return self._task.decode_settings(decode.replace(seed=decode.seed or 0))

    def _generate(self, contexts: Sequence[str], decode: DecodeConfig) -> list[str]:
        """A prompt is cut from the left, to leave the output room in the context, if it can."""
        limit, predictor = decode.max_new_tokens or 0, self._predictor
        room = self.max_length - limit if limit < self.max_length else self.max_length
        prompts = []
        for context in contexts:
            ids = self.tok_encode(context)[-room:] or [self.prefix_token_id]
            prompts.append(generation.Prompt(ids, limit, self._samples, is_continued=True))
            self._samples += 1  # A task that repeats a request must get another sample.
        with Session(predictor.draft).active():
            outputs = generation.generate_texts(
                predictor.model, predictor.mesh, self._tokenizer, prompts, decode
            )
        return [best.text for best, *_ in outputs]


def run_command(predictor: Predictor, arguments: Sequence[str]) -> None:
    """Runs lm-eval's own command line on a loaded model."""
    from lm_eval.__main__ import cli_evaluate
    from lm_eval.api.registry import register_model

    class Loaded(HarnessModel):
        def __init__(self, **_: Any) -> None:  # It has no use for a batch size or a device.
            super().__init__(predictor)

    register_model(NAME)(Loaded)
    before, sys.argv = sys.argv, ["lm-eval", "run", "--model", NAME, *arguments]
    try:
        cli_evaluate()
    finally:
        sys.argv = before
