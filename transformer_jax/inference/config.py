"""How text is generated."""

import contextlib
import json
import os
from typing import Annotated, Any, ClassVar, Literal, Self

import pydantic

from transformer_jax.errors import UserError
from transformer_jax.utils.settings import Count, NonNegative, Positive, Settings, Share, Whole


class DecodeConfig(Settings):
    _section: ClassVar = "decode."

    beams: Annotated[int, pydantic.Field(ge=1, le=1024)] = 1
    """Above 1, beam search."""
    n_best: Annotated[int, pydantic.Field(ge=1, le=1024)] = 1
    """Above 1, also gives `alternatives`: that many samples, or the best of at least that many
    beams."""
    length_penalty: float = 1.0
    """A beam's score is its log-probability over (generated tokens) ^ length_penalty."""
    early_stopping: bool | Literal["never"] = "never"
    """`never` searches until no beam can win. `true` stops once `beams` sequences have ended, and
    `false` once no beam would join those at its present length."""
    renormalize: bool = False
    """Beam search shares the probability of banned tokens among the others, as OPUS-MT asks."""
    temperature: NonNegative = 0.0
    """0 is greedy."""
    top_k: Whole | None = None
    """Samples among the k likeliest tokens. 0 is all of them."""
    top_p: Annotated[float, pydantic.Field(gt=0, le=1)] | None = None
    """Samples among the fewest likeliest tokens whose probabilities reach p."""
    max_new_tokens: Count | None = None
    """The most tokens to generate."""
    max_length: Count | None = None
    """The most tokens in the decoder's whole sequence: its prompt or start token counts too."""
    min_new_tokens: Whole = 0
    """No end token comes before this many generated tokens."""
    min_length: Whole = 0
    """No end token comes before this length, counted like `max_length`. The maximum wins."""
    repetition_penalty: Positive = 1.0
    """Above 1, makes tokens less likely that the sequence has already."""
    no_repeat_ngram_size: Annotated[int, pydantic.Field(ge=0, le=64)] = 0
    """No run of this many tokens occurs twice."""
    forced_first_token: Whole | None = None
    """The id that every output starts with."""
    forced_last_token: Whole | None = None
    """The last token of a sequence that reaches the maximum length."""
    end_tokens: tuple[Whole, ...] | None = None
    """Ids that end a sequence. By default, the tokenizer's end token."""
    banned_tokens: tuple[Whole, ...] | None = None
    """Ids that are never generated. By default, the tokenizer's other special tokens."""
    banned_first_tokens: tuple[Whole, ...] | None = None
    """Ids that never start an output."""
    stop: tuple[Annotated[str, pydantic.Field(min_length=1)], ...] = ()
    """Strings that end an output, which leaves them out. Give one, or several as a JSON list."""
    target_prefix: str | None = None
    """The text that each translation starts with."""
    token_logprobs: bool = False
    """Also gives each token with its log-probability."""
    language: str | None = None
    """The language to translate into. For speech, a code such as `en`, by default detected."""
    source_language: str | None = None
    """The language to translate from, for the models that are told it: M2M-100 and NLLB."""
    threshold: Share = 0.5
    """The least score of a detected object, or of each of a text's several labels."""
    allow_no_answer: bool | None = None
    """A question may get an empty answer. By default, if the training or test data has such."""
    chat: bool = False
    """Puts a prompt into the model's chat template, as the user's turn."""
    by_sentence: bool | None = None
    """Translates sentence by sentence. By default, if the model was trained on sentences."""
    protect: bool | None = None
    """Variables, tags, URLs and addresses come through a translation unchanged. By default, if the
    model was trained with `data.copying`."""
    glossary: str | None = None
    """A file of terms and the translations that they must get, in two columns."""
    guess_ahead: bool = True
    """Where it pays, checks several guessed tokens in one step. The output stays the same."""
    draft: str | None = None
    """A smaller model with the same vocabulary, which makes those guesses."""
    seed: Whole | None = None
    """A sample depends on this and on its input's number. Without it, a loaded model's sampling
    calls take the seeds 0, 1, 2 and so on."""

    @pydantic.field_validator("end_tokens", "banned_tokens", "banned_first_tokens", mode="before")
    @classmethod
    def _listed(cls, value: object) -> object:
        return str(value).split(",") if isinstance(value, str | int) else value

    @pydantic.field_validator("stop", mode="before")
    @classmethod
    def _strings(cls, value: object) -> object:
        if not isinstance(value, str):
            return () if value is None else value
        with contextlib.suppress(ValueError):
            if value.startswith('["'):
                return json.loads(value)
        return [value]

    @pydantic.field_validator("draft", mode="before")
    @classmethod
    def _path(cls, value: object) -> object:
        return os.fspath(value) if isinstance(value, os.PathLike) else value

    @pydantic.field_validator("glossary", mode="before")
    @classmethod
    def _absolute(cls, value: object) -> object:
        return (
            os.path.abspath(os.path.expanduser(value))
            if isinstance(value, str | os.PathLike)
            else value
        )

    @pydantic.model_validator(mode="after")
    def _one_method(self) -> Self:
        if self.beams > 1 and self.temperature > 0:
            raise UserError(
                f"decode.beams={self.beams} searches, and decode.temperature={self.temperature} "
                "samples. Set decode.beams=1 or decode.temperature=0."
            )
        return self

    def updated(self, **options: Any) -> Self:
        """These defaults under a caller's options. Asking for one method turns the other off."""
        if not options:
            return self
        asked = type(self)(**options)
        implied: dict[str, Any] = {}
        if asked.beams > 1:
            implied = {"temperature": 0.0}
        elif asked.temperature > 0:
            implied = {"beams": 1}
        elif (asked.top_k or asked.top_p) and "temperature" not in options:
            implied = {"beams": 1, "temperature": self.temperature or 1.0}
        if asked.max_length or asked.max_new_tokens:
            implied |= {"max_length": None, "max_new_tokens": None}
        merged = self.replace(**implied | options)
        if merged.n_best > merged.beams and not merged.temperature:
            return merged.replace(beams=merged.n_best)
        return merged

    def limit(self, prompt: int, default: int) -> int:
        """How many tokens may follow a decoder's prompt of a given length."""
        by_length = None if self.max_length is None else max(self.max_length - prompt, 0)
        return min((n for n in (self.max_new_tokens, by_length) if n is not None), default=default)
