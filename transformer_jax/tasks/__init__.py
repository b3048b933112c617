"""One file a task. Importing a task's module registers it."""

from transformer_jax.tasks import language_model, translation

__all__ = ["language_model", "translation"]
