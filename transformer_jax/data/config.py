"""The `data.*` settings: where the data is, and how it becomes tokens."""

import io
from typing import Annotated, Literal

import pydantic

from transformer_jax.errors import UserError
from transformer_jax.utils.settings import Count, Positive, Settings, Share


class DataConfig(Settings):
    train: str | None = None
    """A path, folder, glob or URL; `SOURCE,TARGET`; `tfds:NAME:SPLIT`; or `synthetic`."""
    valid: str | None = None
    """By default, a part of the training data is held out."""
    test: str | None = None
    """What `evaluate` scores. By default, the validation split."""
    holdout: Annotated[float, pydantic.Field(gt=0, lt=1)] = 0.05
    """The share held out when there is no `valid`, up to 1,000 sources or a million characters."""
    columns: str | None = None
    """By name or 0-based number, as `en,de` or `0,1`. `title+body` joins two columns."""
    tags: str | None = None
    """The names of tags that the data gives as numbers, from 0 on, as `O,B-PER,I-PER`."""
    encoding: str = "utf-8"
    """The encoding of text files, as Python names it."""
    prefix: str = ""
    """Text that goes before each source, such as T5's `summarize:`."""
    tokenizer: str | None = None
    """An existing tokenizer (a file, folder or hub name) to use instead of training one."""
    units: Literal["subwords", "characters"] = "subwords"
    """What a new tokenizer learns."""
    vocabulary: Annotated[int, pydantic.Field(ge=260, le=1_000_000)] | None = None
    """The most tokens to learn, with 256 for bytes and 3 special ones. By default it grows with
    the corpus, to 32,000."""
    pack: bool = True
    """Fills each row with several examples. Otherwise rows are padded, in up to four lengths."""
    max_skipped: Share = 0.01
    """The share of the usable rows that may be left out of training for their length."""
    bleu_tokenizer: Literal["13a", "intl", "zh", "char", "none"] | None = None
    """How sacreBLEU finds words. By default it suits the script. `none` is for tokenised files."""
    augment: Literal["none", "crop", "crop+flip"] = "crop+flip"
    """Random changes to the pictures that are trained on. A detector's are never cropped."""
    split: tuple[Positive, Positive, Positive] = (0.7, 0.1, 0.2)
    """A series' parts for training, validation and testing, in time's order: shares, or rows."""
    season: Count | None = None
    """The steps in a season, for a forecast's baseline. By default it follows from the dates."""
    cache: str | None = None
    """The folder for tokenised data. By default, in the user's cache folder."""

    @property
    def training_path(self) -> str:
        if self.train is None:
            raise UserError("There is no training data. Add data.train=FILE to the command.")
        return self.train

    @pydantic.field_validator("split", mode="before")
    @classmethod
    def _to_list(cls, value: object) -> object:
        return value.split(",") if isinstance(value, str) else value

    @pydantic.field_validator("columns", "tags", mode="before")
    @classmethod
    def _from_list(cls, value: object) -> object:
        return ",".join(map(str, value)) if isinstance(value, list | tuple) else value

    @pydantic.field_validator("encoding")
    @classmethod
    def _known_encoding(cls, name: str) -> str:
        try:
            io.TextIOWrapper(io.BytesIO(), name)
        except LookupError:
            raise ValueError("name one that Python knows, such as utf-8 or cp1252") from None
        return name
