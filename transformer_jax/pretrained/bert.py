"""BERT."""

from typing import Any, ClassVar

from transformer_jax.pretrained.family import Family, attention, blocks

BODY = {
    "embedding": "~embeddings.word_embeddings",
    "encoder_stem.positions": "~embeddings.position_embeddings",
    "encoder_stem.types": "~embeddings.token_type_embeddings",
    "encoder_stem.norm": "~embeddings.LayerNorm",
    **blocks(
        "encoder",
        "~encoder.layer",
        {
            **attention("mixer", "attention", "self.query self.key self.value output.dense"),
            "mixer_norm": "attention.output.LayerNorm",
            "feed_forward.up": "intermediate.dense",
            "feed_forward.down": "output.dense",
            "feed_forward_norm": "output.LayerNorm",
        },
    ),
    "head.tags.labels": "classifier",
    "head.spans.labels": "qa_outputs",
}
POST_NORM = {
    "positions": "learned",
    "embedding_norm": True,
    "norm": "layer",
    "norm_place": "post",
    "attention_bias": True,
    "feed_forward_bias": True,
}


def encoder_classes(stem: str) -> dict[str, str]:
    return {
        "classification": f"{stem}ForSequenceClassification",
        "tagging": f"{stem}ForTokenClassification",
        "question-answering": f"{stem}ForQuestionAnswering",
        "masked-lm": f"{stem}ForMaskedLM",
        "embedding": f"{stem}Model",
    }


class Bert(Family):
    name, base = "bert", "bert."
    architectures = encoder_classes("Bert")
    fixed = POST_NORM
    keys: ClassVar[dict[str, tuple[str, Any]]] = {
        "vocabulary": ("vocab_size", 30522),
        "layers": ("num_hidden_layers", 12),
        "width": ("hidden_size", 768),
        "heads": ("num_attention_heads", 12),
        "feed_forward": ("intermediate_size", 3072),
        "context": ("max_position_embeddings", 512),
        "token_types": ("type_vocab_size", 2),
        "activation": ("hidden_act", "gelu"),
        "norm_epsilon": ("layer_norm_eps", 1e-12),
        "tie_embeddings": ("tie_word_embeddings", True),
        "dropout": ("hidden_dropout_prob", 0.1),
    }
    only: ClassVar[dict[str, Any]] = {
        "position_embedding_type": "absolute",
        "is_decoder": False,
        "add_cross_attention": False,
    }
    modules = BODY | {
        "head.classes.pool": "~pooler.dense",
        "head.classes.labels": "classifier",
        "head.words.transform": "cls.predictions.transform.dense",
        "head.words.norm": "cls.predictions.transform.LayerNorm",
        "head.words.output": "cls.predictions.decoder",
        "head.words": "cls.predictions|cls.predictions.decoder",
    }
    ignored = r"embeddings\.(position|token_type)_ids|pooler\..*|cls\.seq_relationship\..*"
