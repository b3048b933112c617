"""DistilBERT."""

from transformer_jax.pretrained.bert import POST_NORM, encoder_classes
from transformer_jax.pretrained.family import Family, attention, blocks


class DistilBert(Family):
    name, base = "distilbert", "distilbert."
    architectures = encoder_classes("DistilBert")
    fixed = POST_NORM | {"norm_epsilon": 1e-12, "pooler": "relu"}
    keys = {
        "vocabulary": ("vocab_size", 30522),
        "layers": ("n_layers", 6),
        "width": ("dim", 768),
        "heads": ("n_heads", 12),
        "feed_forward": ("hidden_dim", 3072),
        "context": ("max_position_embeddings", 512),
        "activation": ("activation", "gelu"),
        "tie_embeddings": ("tie_word_embeddings", True),
        "dropout": ("dropout", 0.1),
    }
    modules = {
        "embedding": "~embeddings.word_embeddings",
        "encoder_stem.positions": "~embeddings.position_embeddings",
        "encoder_stem.norm": "~embeddings.LayerNorm",
        **blocks(
            "encoder",
            "~transformer.layer",
            {
                **attention("mixer", "attention", "q_lin k_lin v_lin out_lin"),
                "mixer_norm": "sa_layer_norm",
                "feed_forward.up": "ffn.lin1",
                "feed_forward.down": "ffn.lin2",
                "feed_forward_norm": "output_layer_norm",
            },
        ),
        "head.classes.pool": "pre_classifier",
        "head.classes.labels": "classifier",
        "head.tags.labels": "classifier",
        "head.spans.labels": "qa_outputs",
        "head.words.transform": "vocab_transform",
        "head.words.norm": "vocab_layer_norm",
        "head.words.output": "vocab_projector",
        "head.words": "vocab_projector",
    }
    ignored = r"embeddings\.position_ids"
