"""Text to ids and back, the same under tokenizers 0.23 and 1.x."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

import tokenizers

from transformer_jax.data import hub
from transformer_jax.data.bpe import special_token
from transformer_jax.errors import UserError
from transformer_jax.storage import Folder

END_TOKENS = ("</s>", "<|endoftext|>", "<|end_of_text|>", "<eos>", "[SEP]", "[EOS]")
START_TOKENS = ("<s>", "<|begin_of_text|>", "<bos>", "[CLS]", "[BOS]")


class Tokenizer:
    """Adds no token unasked, and text that spells a special token stays text."""

    def __init__(self, description: str) -> None:
        """`description` is the text of a `tokenizer.json`. It gets an end token if it has none."""
        spec = json.loads(description) | {"padding": None, "truncation": None}
        added = spec.setdefault("added_tokens", [])
        self._compile(spec)
        if not any(token["content"] in END_TOKENS for token in added if token["special"]):
            added.append(special_token(self._engine.get_vocab().get("</s>", self.size), "</s>"))
            self._compile(spec)
        self.special: dict[str, int] = {t["content"]: t["id"] for t in added if t["special"]}
        self.end = next(self.special[name] for name in END_TOKENS if name in self.special)
        self.start = next((self.special[n] for n in START_TOKENS if n in self.special), self.end)

    def _compile(self, spec: dict[str, Any]) -> None:
        self.description = json.dumps(spec, ensure_ascii=False)
        engine: Any = tokenizers.Tokenizer.from_str(self.description)
        self._options = {"add_special_tokens": False}
        if hasattr(engine, "compile"):
            engine = engine.compile()
            self._options["encode_special_tokens"] = True
        else:
            engine.encode_special_tokens = True
        self._engine: Any = engine
        self.size: int = max(self._engine.get_vocab().values()) + 1

    @classmethod
    def load(cls, place: str) -> "Tokenizer":
        """From a `tokenizer.json`, a folder that has one, or a model's name on the hub."""
        if hub.is_name(place):
            place = hub.fetch(place, ["tokenizer.json"])
        folder, name = Folder(place), "tokenizer.json"
        if folder.fs.isfile(folder.place):
            parent, _, name = folder.place.rpartition("/")
            folder = Folder(parent)
        if not folder.has(name):
            raise UserError(
                f"There is no tokenizer at {place}. Give data.tokenizer a tokenizer.json, a folder "
                "that has one, or a model's name on the Hugging Face hub."
            )
        try:
            return cls(folder.read(name).decode("utf-8-sig"))
        except Exception as error:  # tokenizers 0.23 raises the bare class.
            raise UserError(f"{folder / name} is not a valid tokenizer.json: {error}") from None

    def encode(self, text: str) -> list[int]:
        return self.encode_batch([text])[0]

    def encode_batch(self, texts: Iterable[str]) -> list[list[int]]:
        return [item.ids for item in self._engine.encode_batch(list(texts), **self._options)]

    def decode(self, ids: Sequence[int]) -> str:
        """The text, without special tokens."""
        return str(self._engine.decode([int(i) for i in ids], skip_special_tokens=True))

    def pieces(self, ids: Sequence[int]) -> list[str]:
        return [self._engine.id_to_token(int(i)) for i in ids]
