"""Published checkpoints. One file a family: its config and its weight names, in both directions."""

from transformer_jax.pretrained import bart, bert, distilbert, gpt2, llama, roberta, t5

__all__ = ["bart", "bert", "distilbert", "gpt2", "llama", "roberta", "t5"]
