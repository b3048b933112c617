"""Writes a model in the Hugging Face layout, as the family whose settings it has."""

import json
import os
import shutil
import uuid
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from transformer_jax.data.pipeline import chat
from transformer_jax.data.tokenizers.tokenizer import USUAL_NAMES, Tokenizer
from transformer_jax.errors import UserError
from transformer_jax.inference.config import DecodeConfig
from transformer_jax.models.blueprint import Weights
from transformer_jax.models.catalog import ModelClass
from transformer_jax.models.config import ModelConfig
from transformer_jax.models.encoder import TextEncoder
from transformer_jax.pretrained import generation, peft, sentence_models, tensors, token_order
from transformer_jax.pretrained.family import FAMILIES, MULTI_LABEL, REGRESSION, Family, Json
from transformer_jax.utils.storage import TEMPORARY, writing


def find_family(model: ModelConfig, task: str, model_class: ModelClass | None) -> Family:
    """The family that gives the model's architecture back after a round trip through its config."""
    architecture = model_class.settings(model).architecture if model_class else dict(model).keys()
    ours, obstacles = model.resolved(), {}
    for name in sorted(FAMILIES, key=lambda name: name != model.family):
        family = FAMILIES[name]
        if task not in family.architectures or (family.imposes_tokenizer and name != model.family):
            continue
        constants = family.constants(model)
        stored = family.stored_settings(constants, constants.__getitem__)
        settings = family.settings(family.config(model)) | family.task_settings(task) | stored
        nearest = ModelConfig.model_construct(**settings)
        compared = set(architecture)
        if model_class is TextEncoder:
            compared |= _head_settings(family, task, model, nearest)
        obstacles[name] = [
            f"model.{key}={ours[key]} ({name} has {value})"
            for key, value in nearest.resolved().items()
            if key in compared and value != ours[key]
        ]
        if not obstacles[name]:
            return family
    if not obstacles:
        raise UserError(f"No published family has the task {task}, so it cannot be exported.")
    fewest = min(obstacles, key=lambda name: len(obstacles[name]))
    raise UserError(
        "This model matches no family that transformers has. In the way of the nearest: "
        f"{', '.join(obstacles[fewest])}. Train with those settings to export."
    )


def _head_settings(family: Family, task: str, model: ModelConfig, nearest: ModelConfig) -> set[str]:
    """The settings that shape the head of a task on a `TextEncoder`."""
    head = family.head(task)
    if family.is_headless(task) or model.backbone == "decoder":
        return set()
    if head is None:  # The head for words.
        return {"pooler_bias"}
    if head == "classes" and model.backbone == "encoder":
        return {"pooler", "pooler_bias", "classifier_pooling"}
    has_hidden_layer = head == "classes" or "normed" in (model.pooler, nearest.pooler)
    return {"pooler", "pooler_bias"} if has_hidden_layer else set()


def export(
    out: Path,
    family: Family,
    task: str,
    model: ModelConfig,
    decode: DecodeConfig,
    weights: Weights,
    tokenizer: Tokenizer | None,
    labels: Sequence[str],
    facts: Json,
    prefix: str = "",
    adapter: peft.Adapter | None = None,
) -> None:
    """Writes the folder `out`, which appears whole or not at all.

    With an `adapter`, the folder holds that, and `weights` are those of its base.
    """
    dtype = next(x.dtype for x in weights.values() if x.ndim > 1)
    if tokenizer and family.padding_id is not None:
        tokenizer, weights, decode = token_order.with_padding_at(
            family.padding_id, tokenizer, weights, decode
        )
    config = {"pad_token_id": tokenizer and tokenizer.role("pad_token")} | family.config(model)
    config |= {"architectures": [family.architectures[task]], "dtype": dtype.name}
    if model.tie_embeddings and not config.get("tie_word_embeddings", True):
        weights = weights | {"output.table": weights["embedding.table"]}
    if labels:
        config |= {
            "id2label": dict(enumerate(labels)),
            "label2id": {n: i for i, n in enumerate(labels)},
        }
    if facts.get("multi_label"):
        config["problem_type"] = MULTI_LABEL
    elif family.head(task) == "classes" and len(labels) == 1:
        config["problem_type"] = REGRESSION  # Without it, a pipeline takes the score's sigmoid.
    config |= {"allow_no_answer": True} if facts.get("unanswerable") else {}
    files = {"config.json": config, **family.files(model, facts)}
    if tokenizer:
        files["tokenizer_config.json"] = _tokenizer_config(tokenizer, model)
    if tokenizer and family.padding_id is not None:
        # CTranslate2 needs a name for unknown tokens, even where any text can be spelled.
        named = files["tokenizer_config.json"]
        named["unk_token"] = named.get("unk_token") or named["pad_token"]
    if tokenizer and family.generates and family.head(task):
        config |= (ids := _classifier_ids(tokenizer, family))
        if (pad := ids["pad_token_id"]) is not None:
            files["tokenizer_config.json"]["pad_token"] = tokenizer.pieces([pad])[0]
    elif tokenizer and family.generates:
        ids = {"bos_token_id": tokenizer.role("bos_token"), "eos_token_id": tokenizer.end}
        ids |= {"decoder_start_token_id": tokenizer.start} if family.has_stack("encoder") else {}
        config |= ids | {"forced_eos_token_id": None}
        config |= {"prefix": f"{prefix} "} if prefix else {}
        # Text that spells a special token stayed text in training. A template's must not.
        if not (tokenizer.as_published().reads_special_tokens or chat.has_template(tokenizer)):
            files["tokenizer_config.json"]["split_special_tokens"] = True
        padding = tokenizer.end if config["pad_token_id"] is None else config["pad_token_id"]
        files["generation_config.json"] = files.get("generation_config.json", {}) | (
            ids | {"pad_token_id": padding} | generation.generation_config(decode)
        )
    if family.is_headless(task):
        files |= sentence_models.files(model)

    partial = out.with_name(f".{out.name}.{uuid.uuid4().hex[:8]}{TEMPORARY}")
    with writing(str(out)):
        try:
            if not (adapter and adapter.base):
                whole = partial / peft.BASE_FOLDER if adapter else partial
                _write_files(whole, files, tokenizer)
                base = "" if family.is_headless(task) else family.base
                tensors.write(whole, _their_tensors(family, model, weights, base, dtype))
            if adapter:
                del files["config.json"]
                partial.mkdir(parents=True, exist_ok=True)
                files[peft.CONFIG] = adapter.write(partial, out, family, model, task)
                _write_files(partial, files, tokenizer)
            os.replace(partial, out)
        finally:
            shutil.rmtree(partial, ignore_errors=True)


def _write_files(folder: Path, files: Json, tokenizer: Tokenizer | None) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps(content, indent=1), "utf-8")
    for name, stored in (tokenizer.published_files() if tokenizer else {}).items():
        (folder / name).write_bytes(stored)


def _classifier_ids(tokenizer: Tokenizer, family: Family) -> dict[str, int | None]:
    """The ids by which transformers finds a text's last token, and starts BART's decoder."""
    if family.has_stack("encoder"):
        if tokenizer.frame.after[-1:] != [tokenizer.end]:
            raise UserError(
                f"A {family.name} classifier needs texts that close with the end token, and "
                "this tokenizer adds none. Start from a published model."
            )
        ends = dict.fromkeys(("eos_token_id", "decoder_start_token_id"), tokenizer.end)
        return {"pad_token_id": tokenizer.role("pad_token"), **ends}
    candidates = tokenizer.role("pad_token"), tokenizer.end
    usable = (x for x in candidates if x is not None and [x] != tokenizer.frame.after[-1:])
    ids = {"bos_token_id": tokenizer.role("bos_token"), "eos_token_id": tokenizer.end}
    return ids | {"pad_token_id": next(usable, None)}


def _their_tensors(
    family: Family, model: ModelConfig, weights: Weights, base: str, dtype: Any
) -> Iterator[tuple[str, np.ndarray]]:
    yield from ((base + name, tensor) for name, tensor in family.constants(model).items())
    parts = defaultdict(list)
    for name in weights:
        link = family.link(name, model)
        assert link is not None, f"{family.name} has the settings but no name for {name}"
        # Where a tied table has several names, an untied model needs it under each.
        tied = model.tie_embeddings or link.names[0].endswith("lm_head.weight")
        for theirs in link.names[:1] if tied else link.names:
            parts[theirs.replace("~", base)].append((link.part, name, link))
    for theirs, found in parts.items():
        arrays = [link.theirs(np.asarray(weights[name])) for _, name, link in sorted(found)]
        yield theirs, np.concatenate(arrays, axis=found[0][2].output_axis).astype(dtype)


def _tokenizer_config(tokenizer: Tokenizer, model: ModelConfig) -> dict[str, Any]:
    """It names the general class, so that `tokenizer.json` is used as it is."""
    roles = {name: tokenizer.role(name) for name in USUAL_NAMES}
    names = {
        name: tokenizer.pieces([token])[0] for name, token in roles.items() if token is not None
    }
    kept = ("chat_template", "clean_up_tokenization_spaces", "unk_token", "cls_token", "sep_token")
    types = ["token_type_ids"] if model.token_types > 1 else []
    return {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_max_length": model.context,
        "model_input_names": ["input_ids", *types, "attention_mask"],
        **names,
        **{key: tokenizer.settings[key] for key in kept if key in tokenizer.settings},
        **tokenizer.language_settings(),
    }
