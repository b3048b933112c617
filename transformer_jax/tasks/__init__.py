"""One file a task. Importing a task's module registers it."""

# ruff: noqa: F401

from transformer_jax.tasks import forecasting, recommendation
from transformer_jax.tasks.proteins import contacts, residue_tagging
from transformer_jax.tasks.speech import speech_recognition
from transformer_jax.tasks.text import (
    benchmarks,
    classification,
    conversation,
    embedding,
    language_model,
    masked_lm,
    preference,
    prompt_answer,
    question_answering,
    summarisation,
    tagging,
    translation,
)
from transformer_jax.tasks.vision import detection, image_classification
