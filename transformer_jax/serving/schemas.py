"""The bodies of requests. A parameter that is not listed here is refused by name."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

import pydantic
import pydantic_core
from pydantic import BeforeValidator, Field

from transformer_jax.serving.limits import Refusal
from transformer_jax.utils.settings import Count, Share, Whole


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _joined(content: Any) -> Any:
    """A message's parts as one text, so that a special token cannot hide across two of them."""
    if not isinstance(content, list):
        return content
    texts = []
    for part in content:
        match part:
            case {"type": "text", "text": str(text)}:
                texts.append(text)
            case _:
                raise ValueError("only parts of the type text are supported")
    return "".join(texts)


StopString = Annotated[str, Field(min_length=1, max_length=256)]


class Body(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid", allow_inf_nan=False)

    neutral: ClassVar[dict[str, Any]] = {}
    """Unsupported parameters, with the value at which they ask for nothing. Null never does."""

    @pydantic.model_validator(mode="before")
    @classmethod
    def _without_neutral(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        return {k: v for k, v in values.items() if v is not None and v != cls.neutral.get(k)}

    @classmethod
    def parse(cls, body: bytes | Mapping[str, str]) -> Self:
        """Reads JSON, or the parameters of a URL."""
        try:
            values = pydantic_core.from_json(body) if isinstance(body, bytes) else dict(body)
        except ValueError as error:
            raise Refusal(f"The request is not valid JSON: {error}.") from None
        if not isinstance(values, dict):
            raise Refusal("The request must be a JSON object.")
        try:
            return cls.model_validate(values)
        except pydantic.ValidationError as error:
            problem = error.errors()[0]
        name = ".".join(map(str, problem["loc"]))
        if problem["type"] != "extra_forbidden":
            raise Refusal(f"{name} is not valid. {problem['msg']}.", param=name)
        advice = f", except as {cls.neutral[name]}" if name in cls.neutral else ". Leave it out"
        raise Refusal(f"The parameter {name} is not supported{advice}.", param=name)


class Message(Body):
    neutral: ClassVar = {"tool_calls": [], "annotations": []}

    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[str, BeforeValidator(_joined)]

    def for_template(self) -> dict[str, str]:
        role = "system" if self.role == "developer" else self.role
        return {"role": role, "content": self.content}


class Sampling(Body):
    """The `decode.*` settings that every endpoint takes. None of them is compiled in."""

    temperature: Annotated[float, Field(ge=0, le=100)] | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    top_k: Whole | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    seed: Annotated[int, pydantic.AfterValidator(lambda seed: seed % 2**31)] | None = None
    stop: Annotated[list[StopString], BeforeValidator(_listed), Field(max_length=16)] | None = None


class PredictOptions(Sampling):
    max_new_tokens: Count | None = None
    min_new_tokens: Annotated[int, Field(ge=0, le=2**20)] | None = None
    beams: Count | None = None
    n_best: Count | None = None
    length_penalty: Annotated[float, Field(ge=-8, le=8)] | None = None
    token_logprobs: bool | None = None
    target_prefix: str | None = None
    language: Annotated[str, Field(max_length=64)] | None = None
    source_language: Annotated[str, Field(max_length=64)] | None = None
    threshold: Share | None = None
    chat: bool | None = None
    by_sentence: bool | None = None

    def options(self) -> dict[str, Any]:
        return self.model_dump(include=set(PredictOptions.model_fields), exclude_none=True)


class PredictBody(PredictOptions):
    inputs: Annotated[
        list[str | list[str] | list[Message] | dict[str, str]],
        BeforeValidator(_listed),
        Field(min_length=1),
    ]

    def plain_inputs(self) -> list[Any]:
        return [
            [x.for_template() if isinstance(x, Message) else x for x in item]
            if isinstance(item, list)
            else item
            for item in self.inputs
        ]


class StreamOptions(Body):
    neutral: ClassVar = {"include_obfuscation": False}

    include_usage: bool = False


class OpenAIBody(Sampling):
    neutral: ClassVar = {"frequency_penalty": 0, "presence_penalty": 0, "logit_bias": {}}

    model: str | None = None
    max_tokens: Count | None = None
    n: Count = 1
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    user: str | None = None
    """Names the client's own user. It has no bearing on the output, at OpenAI either."""

    def options(self) -> dict[str, Any]:
        options = self.model_dump(include=set(Sampling.model_fields), exclude_none=True)
        return options | ({"max_new_tokens": self.max_tokens} if self.max_tokens else {})


class CompletionBody(OpenAIBody):
    neutral: ClassVar = OpenAIBody.neutral | {"echo": False, "best_of": 1, "suffix": ""}

    prompt: Annotated[list[str], BeforeValidator(_listed), Field(min_length=1)]
    logprobs: int | None = None

    @pydantic.field_validator("logprobs")
    @classmethod
    def _no_alternatives(cls, count: int) -> int:
        if count:
            raise ValueError("only 0 is supported, which gives those of the chosen tokens")
        return count


class ChatBody(OpenAIBody):
    neutral: ClassVar = OpenAIBody.neutral | {
        "top_logprobs": 0,
        "tools": [],
        "tool_choice": "none",
        "response_format": {"type": "text"},
        "store": False,
    }

    messages: Annotated[list[Message], Field(min_length=1)]
    max_completion_tokens: Count | None = None
    logprobs: bool = False

    def options(self) -> dict[str, Any]:
        limits = [n for n in (self.max_tokens, self.max_completion_tokens) if n]
        return super().options() | ({"max_new_tokens": min(limits)} if limits else {})
