"""The base of every config class."""

import decimal
import re
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Self, get_args

import pydantic

from transformer_jax.errors import UserError, suggest

Count = Annotated[int, pydantic.Field(gt=0, lt=2**31)]
LargeCount = Annotated[int, pydantic.Field(gt=0, lt=2**63)]
Whole = Annotated[int, pydantic.Field(ge=0, lt=2**31)]
Positive = Annotated[float, pydantic.Field(gt=0)]
NonNegative = Annotated[float, pydantic.Field(ge=0)]
Share = Annotated[float, pydantic.Field(ge=0, le=1)]
Rate = Annotated[float, pydantic.Field(ge=0, lt=1)]
_SHORT_COUNT = re.compile(r"([0-9]{1,20}(?:\.[0-9]{1,20})?(?:e\+?[0-9]{1,2})?)([kmbt]?)", re.I)
_TYPE_NAME = re.compile(r"bool|constrained-\w+|literal\[.*")
_POWERS = {"": 0, "k": 3, "m": 6, "b": 9, "t": 12}


def read_count(value: Any) -> Any:
    """The integer that text such as `1e4`, `10k`, `30M` or `2.5B` stands for, or else the value."""
    if isinstance(value, str) and (match := _SHORT_COUNT.fullmatch(value)):
        count = decimal.Decimal(match[1]).scaleb(_POWERS[match[2].lower()])
        if count == int(count):
            return int(count)
    return value


def _takes(annotation: Any, kind: type) -> bool:
    return annotation is kind or any(_takes(part, kind) for part in get_args(annotation))


class Settings(pydantic.BaseModel):
    """Frozen, typed settings that refuse unknown keys."""

    model_config = pydantic.ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True
    )

    _section: ClassVar[str] = ""
    """Goes before a setting's name in messages, where a section is built by itself."""

    def __init__(self, /, **values: Any) -> None:
        try:
            super().__init__(**values)
        except pydantic.ValidationError as error:
            raise UserError(self._explain(error.errors()[0])) from None

    # Without this mark pydantic builds nested sections through `__init__`, one by one, and an error
    # would lose the name of its section.
    __init__.__pydantic_base_init__ = True  # type: ignore[attr-defined]

    @pydantic.field_validator("*", mode="before")
    @classmethod
    def _short_counts(cls, value: Any, info: pydantic.ValidationInfo) -> Any:
        if not isinstance(value, str):
            return value
        annotation = cls.model_fields[info.field_name or ""].annotation
        is_count = _takes(annotation, int) and not _takes(annotation, str)
        return read_count(value) if is_count else value

    def replace(self, **changes: Any) -> Self:
        """A validated copy with some settings changed."""
        return type(self)(**{**dict(self), **changes})

    @classmethod
    def typed(cls, name: str, value: Any, prefix: str) -> Any:
        """One setting's value, checked and converted by itself. `prefix` is for the message."""
        field = cls.model_fields[name]
        adapter = pydantic.TypeAdapter(field.rebuild_annotation(), config={"allow_inf_nan": False})
        try:
            return adapter.validate_python(read_count(value))
        except pydantic.ValidationError as error:
            raise UserError(cls._explain(error.errors()[0] | {"loc": (prefix + name,)})) from None

    @classmethod
    def names(cls) -> list[str]:
        """Every setting's dotted name."""
        found = []
        for name, field in cls.model_fields.items():
            section = field.annotation
            if isinstance(section, type) and issubclass(section, Settings):
                found += [f"{name}.{inner}" for inner in section.names()]
            else:
                found.append(name)
        return found

    @classmethod
    def _explain(cls, problem: Any) -> str:
        # Where a setting has several types, the path ends with the one that was tried first.
        key = ".".join(str(part) for part in problem["loc"] if not _TYPE_NAME.fullmatch(str(part)))
        if problem["type"] != "extra_forbidden":
            return f"{cls._section}{key}={problem['input']} is not valid. {problem['msg']}."
        value = problem["input"]
        if isinstance(value, dict) and value:
            key += f".{next(iter(value))}"
        return f"There is no setting {key}. {suggest(key, cls.names())}"


def flatten(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings by their dotted names."""
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        name = f"{prefix}{key}"
        flat |= flatten(value, f"{name}.") if isinstance(value, Mapping) else {name: value}
    return flat
