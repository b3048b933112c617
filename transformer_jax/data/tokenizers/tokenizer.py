"""Text to ids and back, the same under tokenizers 0.23 and 1.x."""

import copy
import functools
import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import tokenizers

from transformer_jax.data.tokenizers import sentence_piece, tokenizer_files
from transformer_jax.data.tokenizers.bpe import WORDS, special_token
from transformer_jax.errors import UserError

USUAL_NAMES = {
    "eos_token": ("</s>", "<|endoftext|>", "<|end_of_text|>", "<eos>", "[SEP]", "[EOS]"),
    "bos_token": ("<s>", "<|begin_of_text|>", "<bos>", "[CLS]", "[BOS]"),
    "mask_token": ("<mask>", "[MASK]"),
    "pad_token": ("<pad>", "[PAD]"),
}
JOINED = (" .", " ?", " !", " ,", " n't", " 'm", " 's", " 've", " 're")
"""What loses its space where a tokenizer's config asks for `clean_up_tokenization_spaces`."""
LANGUAGE_CLASSES = ("MarianTokenizer", "M2M100Tokenizer", "NllbTokenizer", "NllbTokenizerFast")
"""The classes of transformers that an export keeps, as they know of languages."""
LANGUAGE_SETTINGS = (
    "src_lang",
    "tgt_lang",
    "source_lang",
    "target_lang",
    "language_codes",
    "language_tags",
)


class Frame(NamedTuple):
    """The special tokens that go around a text, or around and between two."""

    before: list[int]
    between: list[int]
    after: list[int]
    second_type: int

    def __call__(self, *texts: Sequence[int]) -> tuple[list[int], list[int]]:
        """The ids, and the token types."""
        first = [*self.before, *texts[0], *(self.between if texts[1:] else self.after)]
        second = [*texts[1], *self.after] if texts[1:] else []
        return first + second, [0] * len(first) + [self.second_type] * len(second)


class Tokenizer:
    """Converts between text and token ids.

    It adds no special token by itself. Text that spells a special token is encoded as plain text,
    except by the copy that `as_published` returns.

    Attributes:
        size: The number of ids.
        start: The id that a decoder reads first.
        end: The id that ends a text.
        frame: A function that puts an encoder's special tokens around the ids of one text or two.
            It returns the ids and the token types.

    Example:
        tokenizer = tj.load("runs/ende").tokenizer
    """

    def __init__(self, description: str, settings: Mapping[str, Any] | None = None) -> None:
        """From the text of a `tokenizer.json` and the settings of a `tokenizer_config.json`.

        A tokenizer without an end token gets one.
        """
        self.settings = dict(settings or {})
        self._spec = json.loads(description) | {"padding": None, "truncation": None}
        self._spec.setdefault("added_tokens", [])
        self._compile()
        end = self.role("eos_token")
        self.end = self._add("</s>") if end is None else end
        starts = self.role("decoder_start_token"), self.role("bos_token"), self.end
        self.start = next(token for token in starts if token is not None)

    @classmethod
    def load(cls, path: str) -> "Tokenizer":
        """Loads a tokenizer by itself.

        Args:
            path: A `tokenizer.json`, a run or folder that has a tokenizer, or a name on the hub.

        Example:
            tokenizer = tj.Tokenizer.load("runs/ende")
        """
        try:
            return cls(*tokenizer_files.read(path))
        except UserError:
            raise
        except Exception as error:  # tokenizers 0.23 raises the bare class.
            raise UserError(f"{path} is not a valid tokenizer.json: {error}") from None

    def with_settings(self, **changes: Any) -> "Tokenizer":
        """A copy with other entries in its `tokenizer_config.json`."""
        changed = copy.copy(self)
        changed.settings = self.settings | changes
        return changed

    def as_published(self) -> "Tokenizer":
        """A copy that gives the same ids as transformers.

        A vocabulary learned here is unchanged.
        """
        splitting = self._spec.get("pre_tokenizer") or {}
        if splitting.get("pattern") == {"Regex": WORDS}:
            return self
        published = self.with_settings(**{"split_special_tokens": False} | self.settings)
        steps = splitting.get("pretokenizers", [])
        is_gpt2 = self.settings.get("tokenizer_class") in ("GPT2Tokenizer", "GPT2TokenizerFast")
        if is_gpt2 and [step["type"] for step in steps] == ["Digits", "ByteLevel"]:
            # That class of transformers 5 splits as GPT-2 does, whatever the file says.
            published._spec = self._spec | {"pre_tokenizer": steps[1]}
            published._compile()
        return published

    @property
    def reads_special_tokens(self) -> bool:
        """Whether text that spells a special token becomes that token."""
        return not self.settings.get("split_special_tokens", True)

    @property
    def unknown(self) -> int | None:
        """The id for what the vocabulary cannot spell. None if it can spell anything."""
        model = self._spec["model"]
        if model.get("byte_fallback"):
            return None
        name = model.get("unk_token")
        return self.token_id(name) if name else model.get("unk_id")

    @property
    def can_gain_characters(self) -> bool:
        """Whether it is a unigram vocabulary without bytes, such as T5's."""
        model = self._spec["model"]
        is_unigram = isinstance(model.get("vocab"), list)
        return is_unigram and len(model["vocab"]) == self.size and self.unknown is not None

    def with_characters(self, characters: Sequence[str]) -> "Tokenizer":
        """A copy with a token for each character. Text that it could spell keeps its ids."""
        model = self._spec["model"]
        rarest = min(score for _, score in model["vocab"])
        pieces = [*model["vocab"], *([character, rarest] for character in characters)]
        return Tokenizer(
            json.dumps(self._spec | {"model": model | {"vocab": pieces}}), self.settings
        )

    def with_special_tokens(self, contents: Iterable[str]) -> "Tokenizer":
        """This tokenizer, or a copy that has gained those of the tokens that it lacked."""
        if not (lacking := [content for content in contents if self.token_id(content) is None]):
            return self
        added = [special_token(index, x) for index, x in enumerate(lacking, self.size)]
        return self._with_added([*self._spec["added_tokens"], *added])

    def with_plain_tokens(self, contents: Collection[str]) -> "Tokenizer":
        """A copy in which text can spell these special tokens, with any space after them."""
        plain = {"special": False, "rstrip": True}
        added = self._spec["added_tokens"]
        return self._with_added([x | plain if x["content"] in contents else x for x in added])

    def _with_added(self, tokens: list[Any]) -> "Tokenizer":
        changed = copy.copy(self)
        changed._spec = self._spec | {"added_tokens": tokens}
        changed._compile()
        return changed

    def for_targets(self) -> "Tokenizer":
        """The tokenizer of a translation's targets: this one, except in a Marian model."""
        if not self._is_sentence_piece or self._engine.for_targets() is self._engine:
            return self
        changed = copy.copy(self)
        changed._engine = self._engine.for_targets()
        changed._marking_engine = self._marking_engine.for_targets()
        return changed

    @property
    def _is_sentence_piece(self) -> bool:
        return bool(self._spec["model"].get("type") == sentence_piece.MODEL_TYPE)

    def published_files(self) -> dict[str, bytes]:
        """The files from which transformers reads this tokenizer, apart from its config."""
        if self._is_sentence_piece:
            return sentence_piece.published_files(self._spec["model"])
        return {"tokenizer.json": self.description.encode()}

    def language_settings(self) -> dict[str, Any]:
        """The entries of `tokenizer_config.json` through which a translator gets its languages."""
        kept = {key: value for key in LANGUAGE_SETTINGS if (value := self.settings.get(key))}
        if (name := self.settings.get("tokenizer_class")) not in LANGUAGE_CLASSES:
            return kept
        codes = [token for token in self.special if not token.startswith("<")]
        return kept | {"tokenizer_class": name, "additional_special_tokens": codes}

    def files(self) -> dict[str, str]:
        settings = json.dumps(self.settings, ensure_ascii=False, indent=1)
        return {"tokenizer.json": self.description, "tokenizer_config.json": settings}

    def has_tokens_of(self, other: "Tokenizer") -> bool:
        """Whether each id means the same to both."""
        own, others = ((x.start, x.end, x.pieces(range(x.size))) for x in (self, other))
        return own == others

    def token_id(self, piece: str) -> int | None:
        """The id of one string of the vocabulary."""
        return self._engine.token_to_id(piece)  # type: ignore[no-any-return]

    def role(self, name: str) -> int | None:
        """The id for a role such as `mask_token`, from the settings or else by its usual names."""
        if self.settings.get(name):
            return self.token_id(self.settings[name])
        return next((self.special[n] for n in USUAL_NAMES.get(name, ()) if n in self.special), None)

    def encode(self, text: str) -> list[int]:
        """Returns the ids of a text.

        Example:
            tokens = tokenizer.encode("A dog runs.")
        """
        return self.encode_batch([text])[0]

    def encode_batch(self, texts: Iterable[str]) -> list[list[int]]:
        if self.reads_special_tokens:
            return self.encode_marked_batch(texts)
        return [item.ids for item in self._engine.encode_batch(list(texts), **self._options)]

    def encode_marked(self, text: str) -> list[int]:
        """The ids of a text in which special tokens are meant as such."""
        return self.encode_marked_batch([text])[0]

    def encode_marked_batch(self, texts: Iterable[str]) -> list[list[int]]:
        encoded = self._marking_engine.encode_batch(list(texts), add_special_tokens=False)
        return [item.ids for item in encoded]

    def decode(self, ids: Sequence[int]) -> str:
        """The text, without special tokens. A model may have more ids than there are tokens.

        Args:
            ids: Those of one text.

        Example:
            text = tokenizer.decode(tokens)
        """
        in_vocabulary = [int(i) for i in ids if i < self.size]
        text = str(self._engine.decode(in_vocabulary, skip_special_tokens=True))
        if self.tidies:
            text = text.replace(" ' ", "'")
            for ending in JOINED:
                text = text.replace(ending, ending[1:])
        return text

    @property
    def tidies(self) -> bool:
        model = self._spec["model"]
        return bool(self.settings.get("clean_up_tokenization_spaces")) and "merges" not in model

    def pieces(self, ids: Sequence[int]) -> list[str]:
        """The vocabulary's string for each id.

        Args:
            ids: Those of one text.

        Example:
            pieces = tokenizer.pieces(tokens)
        """
        return [self._engine.id_to_token(int(i)) or "" for i in ids]

    @functools.cached_property
    def frame(self) -> Frame:
        """The special tokens around a text, found by post-processing two short texts."""
        if self._is_sentence_piece:
            return Frame([], [], [self.end], 0)
        (text,), engine = self.encode_batch(["a"]), self._marking_engine
        single, pair = engine.encode("a").ids, engine.encode_batch([("a", "a")])[0]
        first = next(i for i in range(len(single)) if single[i : i + len(text)] == text)
        before, after = single[:first], single[first + len(text) :]
        second = len(pair.ids) - len(after) - len(text)
        return Frame(before, pair.ids[first + len(text) : second], after, pair.type_ids[second])

    def framed(self, before: Sequence[int], after: Sequence[int]) -> "Tokenizer":
        """A copy whose frame is the given one."""

        def parts(kind: str, names: Iterable[str], second: bool = False) -> list[Any]:
            return [{kind: {"id": name, "type_id": int(second)}} for name in names]

        opening, closing = self.pieces(before), self.pieces(after)
        single = (
            parts("SpecialToken", opening) + parts("Sequence", "A") + parts("SpecialToken", closing)
        )
        processor = {
            "type": "TemplateProcessing",
            "single": single,
            "pair": single + parts("Sequence", "B", True) + parts("SpecialToken", closing, True),
            "special_tokens": {
                name: {"id": name, "ids": [token], "tokens": [name]}
                for name, token in zip(opening + closing, [*before, *after], strict=True)
            },
        }
        return Tokenizer(json.dumps(self._spec | {"post_processor": processor}), self.settings)

    def for_encoders(self) -> "Tokenizer":
        """This tokenizer, with a frame and a mask token where it lacks them."""
        if self.frame.before and self.role("mask_token") is not None:
            return self
        framed = self.framed(self.frame.before or [self.start], self.frame.after or [self.end])
        if framed.role("mask_token") is None:
            framed._add("<mask>")
        return framed

    def _add(self, content: str) -> int:
        token = int(self._engine.get_vocab().get(content, self.size))
        self._spec["added_tokens"].append(special_token(token, content))
        self._compile()
        return token

    def _compile(self) -> None:
        self.description = json.dumps(self._spec, ensure_ascii=False)
        self._options = {"add_special_tokens": False}
        self._engine: Any
        self._marking_engine: Any
        if self._is_sentence_piece:
            self._engine = sentence_piece.Engine(self._spec, reads_special_tokens=False)
            self._marking_engine = sentence_piece.Engine(self._spec, reads_special_tokens=True)
        elif hasattr(engine := tokenizers.Tokenizer.from_str(self.description), "compile"):
            self._engine = self._marking_engine = engine.compile()
            self._options["encode_special_tokens"] = True
        else:
            self._engine, self._marking_engine = engine.from_str(self.description), engine
            self._engine.encode_special_tokens = True
        self.size: int = max(self._engine.get_vocab().values()) + 1
        added = self._spec["added_tokens"]
        self.special: dict[str, int] = {t["content"]: t["id"] for t in added if t["special"]}
