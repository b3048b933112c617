"""Published checkpoints. One file a family: its config and its weight names, in both directions."""

from transformer_jax.pretrained import (
    bart,
    bert,
    detr,
    distilbert,
    esm,
    gpt2,
    llama,
    roberta,
    swin,
    t5,
    vit,
    whisper,
)

__all__ = [
    "bart",
    "bert",
    "detr",
    "distilbert",
    "esm",
    "gpt2",
    "llama",
    "roberta",
    "swin",
    "t5",
    "vit",
    "whisper",
]
