"""ESM-2."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from transformer_jax.models.config import ModelConfig
from transformer_jax.pretrained.bert import Bert
from transformer_jax.pretrained.family import Family, Json, attention, blocks
from transformer_jax.pretrained.vit import PRE_NORM


class Esm(Family):
    name, base = "esm", "esm."
    architectures = {
        "masked-lm": "EsmForMaskedLM",
        "residue-tagging": "EsmForTokenClassification",
        "classification": "EsmForSequenceClassification",
        "embedding": "EsmModel",
    }
    fixed = PRE_NORM | {"positions": "rotary", "contact_head": True}
    keys = {ours: theirs for ours, theirs in Bert.keys.items() if ours != "token_types"}
    only = {"is_folding_model": False, "emb_layer_norm_before": False, "hidden_act": "gelu"}
    modules = {
        "embedding": "~embeddings.word_embeddings",
        **blocks(
            "encoder",
            "~encoder.layer",
            {
                **attention("mixer", "attention", "self.query self.key self.value output.dense"),
                "mixer_norm": "attention.LayerNorm",
                "feed_forward.up": "intermediate.dense",
                "feed_forward.down": "output.dense",
                "feed_forward_norm": "LayerNorm",
            },
        ),
        "encoder.norm": "~encoder.emb_layer_norm_after",
        "contacts": "~contact_head.regression",
        "head.tags.labels": "classifier",
        "head.classes.pool": "classifier.dense",
        "head.classes.labels": "classifier.out_proj",
        "head.words.transform": "lm_head.dense",
        "head.words.norm": "lm_head.layer_norm",
        "head.words.output": "lm_head.decoder",
        "head.words": "lm_head",
    }
    ignored = r"embeddings\.position_.*|.*inv_freq|pooler\..*"

    def settings(self, config: Json) -> dict[str, Any]:
        if (kind := config.get("position_embedding_type", "absolute")) != "rotary":
            raise self.unsupported("position_embedding_type", kind)
        blanked = config.get("mask_token_id") if config.get("token_dropout") else None
        return super().settings(config) | {"blanked_token": blanked}

    def stored_settings(
        self, names: Iterable[str], read: Callable[[str], np.ndarray]
    ) -> dict[str, Any]:
        rates = {tuple(read(name).tolist()) for name in names if name.endswith("inv_freq")}
        if len(rates) > 1:
            raise self.unsupported("inv_freq", "another in each layer")
        return {"rotary_rates": rates.pop() if rates else None}

    def constants(self, model: ModelConfig) -> dict[str, np.ndarray]:
        name = "encoder.layer.0.attention.self.rotary_embeddings.inv_freq"
        return {name: np.array(model.rotary_rates, np.float32)} if model.rotary_rates else {}

    def config(self, model: ModelConfig) -> dict[str, Any]:
        masking = {
            "token_dropout": model.blanked_token is not None,
            "mask_token_id": model.blanked_token,
        }
        fixed = {"position_embedding_type": "rotary", "hidden_act": "gelu"}
        return super().config(model) | masking | fixed
