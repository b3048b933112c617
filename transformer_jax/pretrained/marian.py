"""Marian, the architecture of OPUS-MT."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from transformer_jax.layers.positions import sinusoidal_positions
from transformer_jax.pretrained.bart import TextToText
from transformer_jax.pretrained.bert import POST_NORM
from transformer_jax.pretrained.family import Json, with_defaults


class Marian(TextToText):
    name = "marian"
    architectures = dict.fromkeys(("translation", "summarisation"), "MarianMTModel")
    fixed = POST_NORM | {"positions": "sinusoidal", "sinusoids": "halves"}
    fixed |= {"embedding_norm": False, "output_bias": True}
    keys = with_defaults(TextToText.keys, vocabulary=58101)
    only = {
        "share_encoder_decoder_embeddings": True,
        "static_position_embeddings": True,
        **dict.fromkeys(("normalize_before", "normalize_embedding", "add_final_layer_norm"), False),
    }
    ignored = r"(en|de)coder\.embed_positions\.weight"

    def settings(self, config: Json) -> dict[str, Any]:
        settings = super().settings(config)
        if config.get("decoder_vocab_size") not in (None, settings["vocabulary"]):
            raise self.unsupported("decoder_vocab_size", config["decoder_vocab_size"])
        return settings

    def stored_settings(
        self, names: Iterable[str], read: Callable[[str], np.ndarray]
    ) -> dict[str, Any]:
        """Some checkpoints store their sinusoids, perhaps rounded to 16 bits. We compute them."""
        for name in filter(lambda name: "embed_positions" in name, names):
            stored = read(name).astype(np.float32)
            computed = sinusoidal_positions(np.arange(len(stored)), stored.shape[1], "halves")  # type: ignore[arg-type]
            if not np.allclose(stored, computed, atol=0.005):
                raise self.unsupported(name, "no sinusoids")
        return {}
