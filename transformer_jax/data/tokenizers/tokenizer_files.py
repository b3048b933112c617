"""Reads a tokenizer from the various files in which checkpoints store one."""

import json
from typing import Any

from transformer_jax.data.io import hub
from transformer_jax.data.tokenizers import sentence_piece
from transformer_jax.data.tokenizers.bpe import special_token
from transformer_jax.errors import UserError
from transformer_jax.utils.storage import Folder

NAMES = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.txt", "vocab.json", "merges.txt", "chat_template.jinja"),
    *(sentence_piece.SOURCE, sentence_piece.TARGET, sentence_piece.M2M, sentence_piece.T5),
)


def read(source: str) -> tuple[str, dict[str, Any]]:
    """The text of a `tokenizer.json`, and the settings that go with it."""
    folder = Folder(hub.fetch(source, NAMES) if hub.is_name(source) else source)
    if folder.fs.isfile(folder.path):
        return folder.fs.cat_file(folder.path).decode("utf-8-sig"), {}
    settings = _settings(folder)
    if folder.has("tokenizer.json"):
        return folder.read("tokenizer.json").decode("utf-8-sig"), settings
    if folder.has("vocab.txt") and settings.get("tokenizer_class") == "EsmTokenizer":
        spec = _residues(folder)
    elif folder.has("vocab.txt"):
        spec = _word_pieces(folder, settings)
    elif folder.has("vocab.json") and folder.has("merges.txt"):
        spec = _byte_pairs(folder, settings)
    elif folder.has(sentence_piece.SOURCE):
        spec = sentence_piece.marian(folder, settings)
    elif folder.has(sentence_piece.M2M) and folder.has("vocab.json"):
        spec = sentence_piece.m2m_100(folder, settings)
    elif folder.has(sentence_piece.T5):
        spec = sentence_piece.t5(folder, settings)
    else:
        raise UserError(
            f"There is no tokenizer at {source}. It needs a tokenizer.json, a vocab.txt, a "
            "vocab.json with merges.txt, or the SentencePiece files of Marian, M2M-100 or T5. "
            "transformers' save_pretrained writes the first."
        )
    known = {token["content"] for token in spec["added_tokens"]}
    for content, token in folder.read_json("added_tokens.json", {}).items():
        if content not in known:
            spec["added_tokens"].append(special_token(token, content) | {"special": False})
    return json.dumps({"version": "1.0", **spec}), settings


def _settings(folder: Folder) -> dict[str, Any]:
    stored = folder.read_json("special_tokens_map.json", {})
    stored |= folder.read_json("tokenizer_config.json", {})
    settings = {
        key: value["content"] if key.endswith("_token") and isinstance(value, dict) else value
        for key, value in stored.items()
    }
    if folder.has("chat_template.jinja"):
        settings["chat_template"] = folder.read("chat_template.jinja").decode()
    return settings


def _lines(folder: Folder, name: str) -> list[str]:
    return (
        folder.read(name).decode("utf-8-sig").replace("\r\n", "\n").removesuffix("\n").split("\n")
    )


def _word_pieces(folder: Folder, settings: dict[str, Any]) -> dict[str, Any]:
    vocabulary = {token: index for index, token in enumerate(_lines(folder, "vocab.txt"))}
    roles = ("pad", "unk", "cls", "sep", "mask")
    names = {role: settings.get(f"{role}_token") or f"[{role.upper()}]" for role in roles}
    return {
        "added_tokens": [
            special_token(vocabulary[n], n) for n in names.values() if n in vocabulary
        ],
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": settings.get("tokenize_chinese_chars", True),
            "strip_accents": settings.get("strip_accents"),
            "lowercase": settings.get("do_lower_case", True),
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {
            "type": "BertProcessing",
            **{role: [names[role], vocabulary[names[role]]] for role in ("sep", "cls")},
        },
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
        "model": {
            "type": "WordPiece",
            "unk_token": names["unk"],
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
            "vocab": vocabulary,
        },
    }


def _residues(folder: Folder) -> dict[str, Any]:
    """ESM's tokenizer: a token for each letter, in either case."""
    vocabulary = {token.strip(): index for index, token in enumerate(_lines(folder, "vocab.txt"))}
    ends = {"cls": ["<cls>", vocabulary["<cls>"]], "sep": ["<eos>", vocabulary["<eos>"]]}
    capitals = [
        {"type": "Replace", "pattern": {"String": letter.lower()}, "content": letter}
        for letter in vocabulary
        if letter.isupper()
    ]
    return {
        "added_tokens": [special_token(i, name) for name, i in vocabulary.items() if len(name) > 1],
        "normalizer": {"type": "Sequence", "normalizers": capitals},
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "post_processor": {"type": "BertProcessing", **ends},
        "decoder": {"type": "Fuse"},
        "model": {"type": "BPE", "unk_token": "<unk>", "vocab": vocabulary, "merges": []},
    }


def _byte_pairs(folder: Folder, settings: dict[str, Any]) -> dict[str, Any]:
    """GPT-2's tokenizer, or where the vocabulary has their tokens, RoBERTa's and BART's."""
    vocabulary = folder.read_json("vocab.json")
    merges = [line for line in _lines(folder, "merges.txt") if not line.startswith("#version")]
    flags = {"add_prefix_space": bool(settings.get("add_prefix_space")), "trim_offsets": True}
    usual = ("<|endoftext|>", "<s>", "<pad>", "</s>", "<unk>", "<mask>")
    names = {*usual, *(v for k, v in settings.items() if k.endswith("_token"))} & vocabulary.keys()
    processor = None
    if {"<s>", "</s>"} <= names:
        ends = {"cls": ["<s>", vocabulary["<s>"]], "sep": ["</s>", vocabulary["</s>"]]}
        processor = {"type": "RobertaProcessing", **ends, **flags}
    return {
        "added_tokens": [
            special_token(vocabulary[n], n) for n in sorted(names, key=vocabulary.get)
        ],
        "pre_tokenizer": {"type": "ByteLevel", **flags},
        "post_processor": processor,
        "decoder": {"type": "ByteLevel", **flags},
        "model": {"type": "BPE", "vocab": vocabulary, "merges": [m.split(" ") for m in merges]},
    }
