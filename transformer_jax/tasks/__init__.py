"""One file a task. Importing a task's module registers it."""

from transformer_jax.tasks import (
    classification,
    embedding,
    language_model,
    masked_lm,
    prompt_answer,
    question_answering,
    summarisation,
    tagging,
    translation,
)

__all__ = [
    "classification",
    "embedding",
    "language_model",
    "masked_lm",
    "prompt_answer",
    "question_answering",
    "summarisation",
    "tagging",
    "translation",
]
