"""The settings that follow from `model.pretrained`."""

from collections.abc import Mapping
from typing import Any

from transformer_jax.errors import UserError
from transformer_jax.models.config import ModelConfig
from transformer_jax.origins import open_origin
from transformer_jax.settings import flatten
from transformer_jax.tasks.base import find_task
from transformer_jax.training.optimizer import OptimizerConfig

FREE = ("pretrained", "lora_rank", "dropout", "attention_dropout", "context", "image_size")
"""The model's settings that the user may still choose."""
LONGEST_CONTEXT = 1024
"""By default, even for a model that allows more, since a row this long is what a step must hold."""


def derived_settings(merged: Mapping[str, Any], by_user: Mapping[str, Any]) -> dict[str, Any]:
    """What goes over a preset, whose shape and rates are for training from scratch."""
    place, task = merged["model.pretrained"], find_task(merged.get("task", "translation")).name
    sections = open_origin(place, task).settings(task)
    model = ModelConfig(**sections["model"])
    if by_user.get("data.tokenizer"):
        raise UserError(f"{place} brings its own tokenizer. Leave data.tokenizer out.")
    for name in ModelConfig.model_fields.keys() - set(FREE):
        if (
            f"model.{name}" in by_user
            and model.replace(**{name: by_user[f"model.{name}"]}) != model
        ):
            raise UserError(f"{place} has model.{name}={getattr(model, name)}. Leave that out.")

    lora = ModelConfig(lora_rank=merged.get("model.lora_rank") or 0).lora_rank
    context = model.context if model.positions == "learned" else min(model.context, LONGEST_CONTEXT)
    # The usual 5e-5 at BERT's width. Wider layers need less, and LoRA ten times as much.
    rate = float(f"{5e-5 * 768 / model.widest * (10 if lora else 1):.1g}")
    return flatten(
        {
            "model": model.replace(pretrained=place, lora_rank=lora, context=context).model_dump(),
            "decode": sections["decode"],
            "data": {"prefix": sections["data"].get("prefix", ""), "tokenizer": None},
            "train": {"epochs": 3, "average": 0},
            "optimizer": OptimizerConfig(learning_rate=rate, weight_decay=0.01).model_dump(),
        }
    )
