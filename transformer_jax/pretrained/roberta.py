"""RoBERTa and XLM-R: BERT, with other heads and with positions that start at 2."""

from typing import Any, ClassVar

from transformer_jax.models.config import ModelConfig
from transformer_jax.pretrained.bert import BODY, Bert, encoder_classes


class Roberta(Bert):
    name, base = "roberta", "roberta."
    architectures = encoder_classes("Roberta")
    # Positions count on from the pad id, and the head for words always uses GELU.
    only: ClassVar[dict[str, Any]] = Bert.only | {"pad_token_id": 1, "hidden_act": "gelu"}
    unused_positions = 2
    modules = BODY | {
        "head.classes.pool": "classifier.dense",
        "head.classes.labels": "classifier.out_proj",
        "head.words.transform": "lm_head.dense",
        "head.words.norm": "lm_head.layer_norm",
        "head.words.output": "lm_head.decoder",
        "head.words": "lm_head|lm_head.decoder",
    }

    def config(self, model: ModelConfig) -> dict[str, Any]:
        return super().config(model) | {"pad_token_id": 1, "hidden_act": "gelu"}


class XlmRoberta(Roberta):
    name = "xlm-roberta"
    architectures = encoder_classes("XLMRoberta")
