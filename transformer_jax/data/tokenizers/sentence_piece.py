"""Tokenizers that are published as SentencePiece files: Marian's, M2M-100's and mT5's.

transformers runs the first two through the sentencepiece library, and looks the pieces up in a
vocabulary of their own. So does `Engine`. Their description has the layout of a `tokenizer.json`,
with the files inside a model of the type `SentencePiece`.
"""

import base64
import copy
import functools
import importlib
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from transformer_jax.data.tokenizers.bpe import special_token
from transformer_jax.errors import UserError
from transformer_jax.utils.storage import Folder

MODEL_TYPE = "SentencePiece"
SOURCE, TARGET, M2M, T5 = "source.spm", "target.spm", "sentencepiece.bpe.model", "spiece.model"
TAG = re.compile(r">>(.*?)<<", re.DOTALL)
M2M_LANGUAGES = {
    "m2m100": """af am ar ast az ba be bg bn br bs ca ceb cs cy da de el en es et fa ff fi fr fy ga
    gd gl gu ha he hi hr ht hu hy id ig ilo is it ja jv ka kk km kn ko lb lg ln lo lt lv mg mk ml mn
    mr ms my ne nl no ns oc or pa pl ps pt ro ru sd si sk sl so sq sr ss su sv sw ta th tl tn tr uk
    ur uz vi wo xh yi yo zh zu""",
    "wmt21": "en ha is ja cs ru zh de",
}
"""For each value of the setting `language_codes`, the codes whose ids follow the vocabulary's."""
Spec = dict[str, Any]


def marian(folder: Folder, settings: dict[str, Any]) -> Spec:
    """Also puts the class and the languages into the settings, which older files leave out."""
    if settings.get("separate_vocabs"):
        raise UserError(f"{folder} has separate_vocabs, which transformer-jax does not support.")
    spec = _description(folder, [SOURCE, TARGET])
    tags = {match[1]: match[0] for match in map(TAG.fullmatch, spec["model"]["vocab"]) if match}
    only = {settings["target_lang"]: ""} if settings.get("target_lang") else {}
    settings |= {"tokenizer_class": "MarianTokenizer"}
    settings.setdefault("language_tags", tags or only)
    return spec


def m2m_100(folder: Folder, settings: dict[str, Any]) -> Spec:
    spec = _description(folder, [M2M])
    codes = [f"__{x}__" for x in M2M_LANGUAGES[settings.get("language_codes", "m2m100")].split()]
    numbered = enumerate(codes, len(spec["model"]["vocab"]))
    spec["added_tokens"] += [special_token(index, code) for index, code in numbered]
    settings |= {"tokenizer_class": "M2M100Tokenizer"}
    return spec


def _description(folder: Folder, names: Sequence[str]) -> Spec:
    for name in (*names, "vocab.json"):
        if not folder.has(name):
            raise UserError(f"{folder} lacks the tokenizer's file {name}. Fetch it again.")
    vocabulary = folder.read_json("vocab.json")
    files = {name: base64.b64encode(folder.read(name)).decode() for name in names}
    special = (name for name in ("<s>", "<pad>", "</s>", "<unk>") if name in vocabulary)
    return {
        "added_tokens": [special_token(vocabulary[name], name) for name in special],
        "model": {"type": MODEL_TYPE, "unk_token": "<unk>", "vocab": vocabulary, "files": files},
    }


def published_files(model: Mapping[str, Any]) -> dict[str, bytes]:
    """The files that a description's model was made from."""
    files = {name: base64.b64decode(content) for name, content in model["files"].items()}
    return files | {"vocab.json": json.dumps(model["vocab"]).encode()}


def t5(folder: Folder, settings: Mapping[str, Any]) -> Spec:
    """A unigram model as transformers converts it for the tokenizers library, without bytes."""
    schema: Any = importlib.import_module("sentencepiece.sentencepiece_model_pb2")  # untyped

    model = schema.ModelProto.FromString(folder.read(T5))
    kinds = schema.ModelProto.SentencePiece
    extra = [f"<extra_id_{n}>" for n in reversed(range(settings.get("extra_ids", 100)))]
    vocabulary = [*([x.piece, x.score] for x in model.pieces), *([name, 0.0] for name in extra)]
    special = {x.piece for x in model.pieces if x.type in (kinds.CONTROL, kinds.UNKNOWN)} | {*extra}
    charsmap = base64.b64encode(model.normalizer_spec.precompiled_charsmap).decode()
    spaces = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": True}
    end = {"SpecialToken": {"id": "</s>", "type_id": 0}}
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    return {
        "added_tokens": [
            special_token(i, x) for i, (x, _) in enumerate(vocabulary) if x in special
        ],
        "normalizer": {"type": "Precompiled", "precompiled_charsmap": charsmap}
        if charsmap
        else None,
        "pre_tokenizer": {
            "type": "Sequence",
            "pretokenizers": [{"type": "WhitespaceSplit"}, spaces],
        },
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [first, end],
            "pair": [first, end, second, end],
            "special_tokens": {
                "</s>": {"id": "</s>", "ids": [model.trainer_spec.eos_id], "tokens": ["</s>"]}
            },
        },
        "decoder": spaces,
        "model": {"type": "Unigram", "unk_id": model.trainer_spec.unk_id, "vocab": vocabulary},
    }


@functools.lru_cache(maxsize=8)
def _processor(content: str) -> Any:
    import sentencepiece

    return sentencepiece.SentencePieceProcessor(model_proto=base64.b64decode(content))


class Encoding(NamedTuple):
    ids: list[int]


class Engine:
    """The methods of the tokenizers library's class that `Tokenizer` calls."""

    def __init__(self, spec: Spec, reads_special_tokens: bool) -> None:
        model, added = spec["model"], {x["content"]: x["id"] for x in spec["added_tokens"]}
        self._ids: dict[str, int] = model["vocab"] | added
        self._pieces = {index: piece for piece, index in self._ids.items()}
        self._special = {token["id"] for token in spec["added_tokens"] if token["special"]}
        self._unknown = self._ids[model["unk_token"]]
        self._added = re.compile(f"({'|'.join(map(re.escape, added))})")
        self._reads_special_tokens, self._has_tags = reads_special_tokens, TARGET in model["files"]
        processors = list(map(_processor, model["files"].values()))
        self._decoder = self._encoder = processors[0]
        self._target_encoder = processors[-1]

    def for_targets(self) -> "Engine":
        """The engine that splits a translation's targets. Only Marian has one of its own."""
        if self._target_encoder is self._encoder:
            return self
        engine = copy.copy(self)
        engine._encoder = self._target_encoder
        return engine

    def get_vocab(self) -> dict[str, int]:
        return self._ids

    def token_to_id(self, piece: str) -> int | None:
        return self._ids.get(piece)

    def id_to_token(self, index: int) -> str | None:
        return self._pieces.get(index)

    def encode_batch(self, texts: Iterable[str], add_special_tokens: bool) -> list[Encoding]:
        return [Encoding([self._ids.get(x, self._unknown) for x in self._split(t)]) for t in texts]

    def _split(self, text: str) -> list[str]:
        pieces = []
        for index, part in enumerate(
            self._added.split(text) if self._reads_special_tokens else [text]
        ):
            if index % 2:
                pieces.append(part)
            elif self._has_tags and (tag := TAG.match(part)):
                pieces += [tag[0], *self._encoder.encode(part[tag.end() :], out_type=str)]
            else:
                pieces += self._encoder.encode(part, out_type=str)
        return pieces

    def decode(self, ids: Sequence[int], skip_special_tokens: bool) -> str:
        """Always without special tokens. A piece that the source's model lacks keeps its mark."""
        pieces = [self._pieces.get(index, "") for index in ids if index not in self._special]
        return str(self._decoder.decode_pieces(pieces) if pieces else "").replace("▁", " ").strip()
