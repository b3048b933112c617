"""One file a task. Importing a task's module registers it."""

from transformer_jax.tasks import (
    classification,
    contacts,
    detection,
    embedding,
    forecasting,
    image_classification,
    language_model,
    masked_lm,
    prompt_answer,
    question_answering,
    recommendation,
    residue_tagging,
    speech_recognition,
    summarisation,
    tagging,
    translation,
)

__all__ = [
    "classification",
    "contacts",
    "detection",
    "embedding",
    "forecasting",
    "image_classification",
    "language_model",
    "masked_lm",
    "prompt_answer",
    "question_answering",
    "recommendation",
    "residue_tagging",
    "speech_recognition",
    "summarisation",
    "tagging",
    "translation",
]
