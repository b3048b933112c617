"""The settings that follow from `model.pretrained`."""

from collections.abc import Mapping
from typing import Any

from transformer_jax.errors import UserError
from transformer_jax.models.config import ModelConfig
from transformer_jax.tasks.base import find_task
from transformer_jax.training.optimizer import OptimizerConfig
from transformer_jax.training.origins import SavedRun, open_origin
from transformer_jax.utils.settings import flatten

ADJUSTABLE = (
    *("pretrained", "lora_rank", "dropout", "attention_dropout", "image_size"),
    *("context", "max_context", "train_length", "classifier_pooling"),
    *("rotary_factor", "yarn_context", "balancing", "r_drop"),
)
"""The model's settings that the user may still choose."""
TRAIN_LENGTH = 1024
"""The default length of training rows, even for a longer context, to bound a step's memory."""
MAX_CONTEXT = 4096
"""How far the context of a model without learned positions may grow, where nothing else says."""


def derived_settings(merged: Mapping[str, Any], by_user: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that replace a preset's, whose shape and rates are for training from scratch."""
    path, task = merged["model.pretrained"], find_task(merged.get("task", "translation")).name
    origin = open_origin(path, task)
    sections, has_reference = origin.settings(task), find_task(task).has_reference
    model = ModelConfig(**sections["model"])
    if by_user.get("data.tokenizer"):
        raise UserError(f"{path} brings its own tokenizer. Leave data.tokenizer out.")
    if by_user.get("model.size"):
        raise UserError(f"{path} has its size already. Leave model.size out.")
    for name in ModelConfig.model_fields.keys() - set(ADJUSTABLE):
        if (
            f"model.{name}" in by_user
            and model.replace(**{name: by_user[f"model.{name}"]}) != model
        ):
            raise UserError(f"{path} has model.{name}={getattr(model, name)}. Leave that out.")

    lora = ModelConfig(lora_rank=merged.get("model.lora_rank") or 0).lora_rank
    if model.positions == "learned":
        if by_user.get("model.max_context"):
            raise UserError(f"{path} has learned its positions. Leave model.max_context out.")
        model = model.replace(max_context=None)
    elif _needs_shorter_rows(model, task):
        model = model.replace(train_length=model.train_length or TRAIN_LENGTH)
    # The usual 5e-5 at BERT's width. Wider layers need less, and LoRA ten times as much.
    rate = 5e-5 * 768 / model.widest * (10 if lora else 1)
    if has_reference:  # DPO soon drifts from its reference, and dropout would blur the comparison.
        rate, model = rate / (5 if lora else 25), model.replace(dropout=0.0, r_drop=0.0)
    optimizer = OptimizerConfig(learning_rate=float(f"{rate:.1g}"), weight_decay=0.01)
    data = {"prefix": sections["data"].get("prefix", ""), "tokenizer": None}
    if isinstance(origin, SavedRun) and not (lora or origin.has_lora) and _alike(origin.task, task):
        optimizer = _recipe(OptimizerConfig(**sections["optimizer"]))
    data["copying"] = sections["data"].get("copying", 0.0)
    # Weights that are published in 16 bits lose nothing by being held in them.
    frozen_precision = "auto" if origin.precision == "float32" else origin.precision
    return flatten(
        {
            "model": model.replace(pretrained=path, lora_rank=lora, size=None).model_dump(),
            "decode": sections["decode"],
            "data": data,
            "train": {"epochs": 1 if has_reference else 3, "average": 0},
            "tuning": {"frozen_precision": frozen_precision} if lora or has_reference else {},
            "optimizer": optimizer.model_dump(),
        }
    )


def _alike(first: str, second: str) -> bool:
    """Whether two tasks are trained the same way, as a task and its variants are."""
    a, b = find_task(first), find_task(second)
    return (issubclass(a, b) or issubclass(b, a)) and a.has_reference == b.has_reference


def _recipe(saved: OptimizerConfig) -> OptimizerConfig:
    """A run's optimizer, for a new run. A branch's cooldown counts its parent's steps."""
    if saved.cooldown_start is None:
        return saved
    return saved.replace(cooldown_start=None, warmup=OptimizerConfig().warmup)


def _needs_shorter_rows(model: ModelConfig, task: str) -> bool:
    """An encoder with about that many positions, such as ESM-2, trains on all of them."""
    if task == "masked-lm":
        return model.context > 2 * TRAIN_LENGTH
    return model.context > TRAIN_LENGTH and find_task(task).body == "decoder"
