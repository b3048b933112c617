"""The model class for each kind of task, and the check that it uses the settings given."""

from collections.abc import Mapping
from typing import Any

from transformer_jax.errors import UserError
from transformer_jax.models.config import ModelConfig
from transformer_jax.models.detr import Detr
from transformer_jax.models.encoder import TextEncoder
from transformer_jax.models.forecaster import Forecaster
from transformer_jax.models.recurrent import RecurrentEncoderDecoder
from transformer_jax.models.speech import SpeechToText
from transformer_jax.models.swin import Swin
from transformer_jax.models.text import EncoderDecoder, LanguageModel
from transformer_jax.models.vit import VisionTransformer

ModelClass = type[
    LanguageModel
    | EncoderDecoder
    | RecurrentEncoderDecoder
    | TextEncoder
    | SpeechToText
    | VisionTransformer
    | Swin
    | Detr
    | Forecaster
]


def model_class(body: str, config: ModelConfig) -> ModelClass | None:
    """The class for a task's `body`, or None if a task from outside brings its own."""
    classes: dict[str, ModelClass] = {
        "decoder": LanguageModel,
        "item decoder": LanguageModel,
        "encoder": TextEncoder,
        "encoder-decoder": RecurrentEncoderDecoder if config.recurrent else EncoderDecoder,
        "speech encoder-decoder": SpeechToText,
        "picture encoder": Swin if config.stages else VisionTransformer,
        "detector": Detr,
        "series encoder": Forecaster,
    }
    return classes.get(body)


def refuse_ignored(body: str, config: ModelConfig, by_user: Mapping[str, Any]) -> None:
    """Refuses a `model.*` key of the user's that the model would ignore, unless it is left off."""
    if (model := model_class(body, config)) is None:
        return
    used, defaults = model.settings(config), ModelConfig()
    ignored = [
        f"model.{name}"
        for name, value in config
        if f"model.{name}" in by_user and name not in used and (value or getattr(defaults, name))
    ]
    if ignored:
        raise UserError(
            f"{', '.join(ignored)} would have no effect on this {model.__name__}, given its other "
            f"settings. Leave {'them' if ignored[1:] else 'it'} out."
        )
