"""The `data.*` settings: where the data is, and how it becomes tokens."""

import contextlib
import io
import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal

import pydantic

from transformer_jax.errors import UserError
from transformer_jax.utils.settings import Count, Positive, Rate, Settings, Share

MAIN = "main"
"""The name of the corpus that `data.train`, `data.valid` and `data.test` give."""
_OWN_SETTING = re.compile(r"\bdata\.(?=(train|valid|test|holdout|columns|encoding|prefix)\b)")


def general_key(key: str) -> str:
    """A setting's name without its corpus: `data.train` for `data.corpora.news.train`."""
    return re.sub(r"^data\.corpora\.[^.]+\.", "data.", key)


def _joined(value: object) -> object:
    return ",".join(map(str, value)) if isinstance(value, list | tuple) else value


def _known_encoding(name: str) -> str:
    try:
        io.TextIOWrapper(io.BytesIO(), name)
    except LookupError:
        raise ValueError("name one that Python knows, such as utf-8 or cp1252") from None
    return name


def _language_names(value: object) -> str:
    given = value if isinstance(value, list | tuple) else [value]
    # YAML reads Norwegian's code, no, as false.
    names = ",".join("no" if name is False else str(name) for name in given).replace(" ", "")
    if not re.fullmatch(r"([\w-]+,)?[\w-]+", names):
        raise ValueError("give the source's and the target's as en,de, or only the target's")
    return names


Names = Annotated[str, pydantic.BeforeValidator(_joined)]
Encoding = Annotated[str, pydantic.AfterValidator(_known_encoding)]
LanguageNames = Annotated[str, pydantic.BeforeValidator(_language_names)]


class CorpusConfig(Settings):
    """One of `data.corpora`. From `holdout` on, a setting that is not given is that of `data`."""

    train: str | None = None
    valid: str | None = None
    test: str | None = None
    weight: Positive | None = None
    """Its part of training, beside the weights of the others."""
    back_translated: bool | Literal["tagged"] = False
    """Its sources are a model's outputs, so none is held out or becomes a target."""
    holdout: Rate | None = None
    columns: Names | None = None
    encoding: Encoding | None = None
    prefix: str | None = None
    languages: LanguageNames | None = None
    both_directions: bool | None = None


class DataConfig(Settings):
    train: str | None = None
    """A path, folder, glob or URL; `SOURCE,TARGET`; `tfds:NAME:SPLIT`; or `synthetic`."""
    valid: str | None = None
    """By default, a part of the training data is held out."""
    test: str | None = None
    """What `evaluate` scores. By default, the validation split."""
    corpora: dict[str, CorpusConfig] = {}  # noqa: RUF012
    """Further corpora by name, as `data.corpora.news=FILE data.corpora.news.weight=2`. See
    [Several corpora](data.md#several-corpora)."""
    holdout: Annotated[float, pydantic.Field(gt=0, lt=1)] = 0.05
    """The share held out when there is no `valid`, up to 1,000 sources or a million characters."""
    columns: Names | None = None
    """By name or 0-based number, as `en,de` or `0,1`. `title+body` joins two columns. After a
    translation's two, any others are further references."""
    languages: LanguageNames | None = None
    """Those of the sources and the targets, as `en,de`, or only the targets'."""
    both_directions: bool = False
    """Also trains a translator on each pair from its target to its source."""
    copying: Share = 0.0
    """Adds this share of made-up pairs, which teach a translator to copy names, numbers and
    protected spans."""
    tags: Names | None = None
    """The names of tags that the data gives as numbers, from 0 on, as `O,B-PER,I-PER`."""
    role_order: Literal["alternating", "any"] = "alternating"
    """Whether a conversation must go user, assistant, user, after at most one system turn."""
    encoding: Encoding = "utf-8"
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
        if self.corpora:
            raise UserError("This task trains on one corpus. Give data.train, not data.corpora.")
        if self.train is None:
            raise UserError("There is no training data. Add data.train=FILE to the command.")
        return self.train

    @property
    def source_language(self) -> str | None:
        return (self.languages or "").rpartition(",")[0] or None

    @property
    def target_language(self) -> str | None:
        return (self.languages or "").rpartition(",")[2] or None

    def scored_files(self) -> list[tuple[str, str]]:
        """What is never trained on: each value of `valid` or `test`, after a name for messages."""
        given = ("data.valid", self.valid), ("data.test", self.test)
        return [(setting, spec) for setting, spec in given if spec]

    def each_corpus(self) -> list["ResolvedCorpus"]:
        """The main corpus, if there is one, and then the others in the order of their names."""
        corpora = dict(sorted(self.corpora.items()))
        if self.train or self.valid or self.test or not corpora:
            main = CorpusConfig(train=self.train, valid=self.valid, test=self.test)
            corpora = {MAIN: main} | corpora
        weighted = any(corpus.weight for corpus in corpora.values())
        shared: dict[str, Any] = dict(self, train=None, valid=None, test=None, corpora={})
        shared |= {"weight": 1.0 if weighted else None, "is_mixed": len(corpora) > 1}
        scored = [(name, x) for name, c in corpora.items() for x in (c.valid, c.test) if x]
        unordered = [
            c.train for c in corpora.values() if c.train and not (c.languages or c.columns)
        ]
        resolved = []
        for name, corpus in corpora.items():
            own: dict[str, Any] = {key: value for key, value in corpus if value is not None}
            if corpus.back_translated:
                own = {"holdout": 0.0, "both_directions": False} | own
            elsewhere = tuple((f"the corpus {other}", x) for other, x in scored if other != name)
            own["ordered_like"] = None if corpus.languages else next(iter(unordered), None)
            resolved.append(ResolvedCorpus(**shared | own, name=name, scored_elsewhere=elsewhere))
        return resolved

    @pydantic.field_validator("split", mode="before")
    @classmethod
    def _to_list(cls, value: object) -> object:
        return value.split(",") if isinstance(value, str) else value

    @pydantic.field_validator("corpora")
    @classmethod
    def _plain_names(cls, corpora: dict[str, CorpusConfig]) -> dict[str, CorpusConfig]:
        for name in corpora:
            if name == MAIN or not re.fullmatch(r"[\w-]{1,40}", name):
                raise UserError(
                    f"data.corpora.{name} needs another name: one of up to 40 letters, digits, _ "
                    f"and -, and not {MAIN}, which stands for data.train."
                )
        return corpora


class ResolvedCorpus(DataConfig):
    """The data settings as they hold for one corpus: its own, over those of `data`."""

    name: str
    weight: Positive | None
    """None if no corpus has a weight, so that each counts by its size."""
    back_translated: bool | Literal["tagged"]
    holdout: Rate
    is_mixed: bool
    """Whether there are other corpora."""
    scored_elsewhere: tuple[tuple[str, str], ...]
    ordered_like: str | None
    """The training data of the first corpus that leaves the order of its columns to its header."""

    def each_corpus(self) -> list["ResolvedCorpus"]:
        return [self]

    def scored_files(self) -> list[tuple[str, str]]:
        return [*super().scored_files(), *self.scored_elsewhere]

    def setting(self, key: str) -> str:
        """The dotted name under which the user gives one of this corpus's settings."""
        return f"data.{key}" if self.name == MAIN else f"data.corpora.{self.name}.{key}"

    @contextlib.contextmanager
    def naming_errors(self) -> Iterator[None]:
        """Makes a message about this corpus's data say so, and name the corpus's own settings."""
        try:
            yield
        except UserError as error:
            if self.name == MAIN:
                raise
            message = _OWN_SETTING.sub(self.setting(""), str(error))
            raise UserError(f"In the corpus {self.name}: {message}") from None
