"""The languages of a translator, and the tokens that ask for them.

Most models read a tag before the source, such as OPUS-MT's `>>fr<<`, and may have one language that
needs none. M2M-100 and NLLB read the code of the source's language, and write that of the target's
as their first token.
"""

import difflib
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from transformer_jax.data.config import DataConfig, ResolvedCorpus
from transformer_jax.data.tokenizers.tokenizer import Tokenizer
from transformer_jax.errors import UserError
from transformer_jax.inference.config import DecodeConfig
from transformer_jax.tasks.text import generation

CODE = re.compile(r"__([a-z]{2,3})__|([a-z]{3}_[A-Z][a-z]{3})")
"""A language's token in M2M-100 or in NLLB, with its name as one of the groups."""
UNNAMED_SOURCE, UNNAMED_TARGET = "source", "target"
BACK_TRANSLATED = "<bt>"


class Openings(NamedTuple):
    """The ids before each source, and before each target."""

    source: list[int]
    target: list[int]


class Direction(NamedTuple):
    source: str | None
    target: str | None
    is_reversed: bool = False


def directions_of(corpus: ResolvedCorpus) -> list[Direction]:
    """The ways in which training reads a corpus."""
    forward = Direction(corpus.source_language, corpus.target_language)
    if not corpus.both_directions:
        return [forward]
    return [forward, Direction(forward.target, forward.source or UNNAMED_SOURCE, True)]


def new_tokens(data: DataConfig) -> list[str]:
    """The tokens that a new vocabulary needs for this data."""
    corpora = [corpus for corpus in data.each_corpus() if corpus.train]
    tags = [_tag(language) for language in _to_tag(corpora, {})]
    return tags + [BACK_TRANSLATED] * any(x.back_translated == "tagged" for x in corpora)


def _tag(language: str) -> str:
    return f">>{language}<<"


def _forward_targets(corpora: Sequence[ResolvedCorpus]) -> set[str]:
    return {corpus.target_language for corpus in corpora if corpus.target_language}


def _to_tag(corpora: Sequence[ResolvedCorpus], tags: Mapping[str, str]) -> list[str]:
    """The languages that need a new tag. The only target of the forward directions needs none."""
    targets = {x.target for corpus in corpora for x in directions_of(corpus) if x.target}
    forward = _forward_targets(corpora)
    return sorted(targets - tags.keys() - (forward if len(forward) == 1 else set()))


class Languages:
    """What a model translates between, from its tokenizer and the facts of its run."""

    def __init__(self, tokenizer: Tokenizer, facts: Mapping[str, Any]) -> None:
        self._tokenizer = tokenizer
        is_published = "decoder_start_token" in tokenizer.settings
        self._published = tokenizer.settings if is_published else {}
        matches = map(CODE.fullmatch, tokenizer.special if is_published else ())
        self.codes = {x[1] or x[2]: tokenizer.special[x[0]] for x in matches if x}
        """The id of each language's code, if the model has codes."""
        self.tags: dict[str, str] = facts.get("languages") or self._published.get(
            "language_tags", {}
        )
        """Otherwise, the tag that asks for each target language."""
        self._default = facts.get("language")
        if self.codes and self._published.get("legacy_behaviour"):
            raise UserError("This tokenizer's legacy_behaviour is not supported. Turn that off.")
        self.frame = tokenizer.frame.before if is_published and not self.codes else []

    @property
    def names(self) -> list[str]:
        return sorted(self.codes or self.tags)

    def default_target(self, decode: DecodeConfig) -> str | None:
        """The language of a call that names none, unless the model has several to choose from."""
        forced = [name for name, code in self.codes.items() if code == decode.forced_first_token]
        untagged = [name for name, tag in self.tags.items() if not tag or len(self.tags) == 1]
        candidates = self._default, *forced, self._published.get("tgt_lang"), *untagged
        return next((name for name in candidates if name in (self.codes or self.tags)), None)

    def openings(self, direction: Direction, back_translated: bool = False) -> Openings:
        """Refuses a language that the model lacks, and a direction that leaves a choice open."""
        marks = self._ids(BACK_TRANSLATED, "bt:") if back_translated else []
        if self.codes:
            source = direction.source or self._published.get("src_lang")
            target = self.codes[_known("decode.language", direction.target, self.codes)]
            code = self.codes[_known("decode.source_language", source, self.codes)]
            return Openings([code, *marks], [target])
        if not self.tags and direction.target:
            raise UserError(
                "This model has no languages to choose from. Leave decode.language="
                f"{direction.target} out, or train one with data.languages."
            )
        tag = self.tags[_known("decode.language", direction.target, self.tags)] if self.tags else ""
        ids = self._ids(tag, f"to {direction.target}:") if tag else []
        return Openings([*self.frame, *ids, *marks], self.frame)

    def _ids(self, token: str, in_words: str) -> list[int]:
        """A model whose vocabulary was fixed without the token is told the same in words."""
        found = self._tokenizer.token_id(token)
        return self._tokenizer.encode(in_words) if found is None else [found]

    def exported_tokenizer(self, default: Direction) -> Tokenizer:
        """The tokenizer as transformers should have it, where a tag is a part of the text."""
        tokenizer = self._tokenizer
        if self.codes:
            source = default.source or self._published.get("src_lang")
            for setting, language in (
                ("decode.source_language", source),
                ("decode.language", default.target),
            ):
                if language:
                    _known(setting, language, self.codes)
            return tokenizer.with_settings(src_lang=source, tgt_lang=default.target)
        tokenizer = generation.with_frame(tokenizer, self.frame, [tokenizer.end])
        if not self.tags:
            return tokenizer
        tokenizer = tokenizer.with_plain_tokens(self.tags.values())
        return tokenizer.with_settings(language_tags=self.tags, tgt_lang=default.target)

    def after_training(self, corpora: Sequence[ResolvedCorpus]) -> dict[str, Any]:
        """The facts of this model once it has been trained on some corpora."""
        forward = _forward_targets(corpora)
        default = min(forward) if len(forward) == 1 else self._default
        if self.codes or not (forward or self.tags):
            return {"language": default} if default else {}
        tags = dict(self.tags)
        if self._published.get("language_tags") and all(tags.values()):  # A typo is no language.
            for language in forward:
                _known("data.languages", language, tags)
        if len(forward) == 1 and default not in tags:
            tags = {name: tag for name, tag in tags.items() if tag} | {min(forward): ""}
        tags |= {language: _tag(language) for language in _to_tag(corpora, tags)}
        return {"languages": tags, "language": default}


def _known(setting: str, language: str | None, names: Collection[str]) -> str:
    if language in names:
        return str(language)
    listed = f"Its languages are: {', '.join(sorted(names))}."
    if language is None:
        raise UserError(
            f"This model has several languages. Choose with {setting}, or for a corpus, with "
            f"data.languages=SOURCE,TARGET. {listed}"
        )
    near = difflib.get_close_matches(language, names, n=1, cutoff=0.7)
    hint = f" Did you mean {near[0]}?" if near else ""
    raise UserError(f"This model has no language {language} for {setting}.{hint} {listed}")


def with_named_languages(data: DataConfig, decode: DecodeConfig, default: str | None) -> DataConfig:
    """The settings with a language for every corpus, if the model is to have more than one.

    A corpus that names none takes those of the decoding settings, or the starting model's default.
    """
    corpora = [corpus for corpus in data.each_corpus() if corpus.train]
    unnamed = [corpus for corpus in corpora if not corpus.languages]
    if not unnamed:
        return data
    target = decode.language or default
    if target is None and len(unnamed) < len(corpora):
        raise UserError(
            f"Other corpora name their languages, and {unnamed[0].setting('train')} does not. Add "
            f"{unnamed[0].setting('languages')}=SOURCE,TARGET, or drop it with "
            f"{unnamed[0].setting('train')}=null."
        )
    if target is None and any(corpus.both_directions for corpus in corpora):
        target = UNNAMED_TARGET
    names = ",".join(filter(None, (decode.source_language, target)))
    return data.replace(languages=names) if target else data
