"""The public names, each also `transformer_jax.NAME`."""

from transformer_jax.api import (
    branch,
    evaluate,
    export,
    harness_model,
    load,
    prepare,
    train,
    tune_process,
)
from transformer_jax.config.schema import Config, load_config
from transformer_jax.data.formats.sources import read_all
from transformer_jax.data.tokenizers.tokenizer import Tokenizer
from transformer_jax.errors import UserError
from transformer_jax.inference.generate import generate
from transformer_jax.layers.attention.alignment import BahdanauAttention, LuongAttention
from transformer_jax.layers.attention.dot_product import scaled_dot_product_attention
from transformer_jax.layers.attention.masks import Mask, causal_mask, padding_mask, segment_mask
from transformer_jax.layers.attention.mechanisms.custom import register_attention
from transformer_jax.layers.attention.multi_head import MultiHeadAttention
from transformer_jax.layers.block import Block
from transformer_jax.layers.feed_forward import FeedForward
from transformer_jax.layers.linear import Linear
from transformer_jax.layers.norms import LayerNorm, RMSNorm
from transformer_jax.layers.positions import (
    LearnedPositions,
    alibi,
    rotary_positions,
    sinusoidal_positions,
)
from transformer_jax.models.config import ModelConfig
from transformer_jax.models.detr import Detr
from transformer_jax.models.encoder import TextEncoder
from transformer_jax.models.forecaster import Forecaster
from transformer_jax.models.own_parts import register_feed_forward, register_mixer, register_norm
from transformer_jax.models.parts import Decoder, DecoderBlock, Encoder, EncoderBlock
from transformer_jax.models.recurrent import RecurrentEncoderDecoder
from transformer_jax.models.speech import SpeechToText
from transformer_jax.models.swin import Swin
from transformer_jax.models.text import EncoderDecoder, LanguageModel
from transformer_jax.models.vit import VisionTransformer
from transformer_jax.pretrained.family import Family
from transformer_jax.report.attention import AttentionMaps
from transformer_jax.runs.chat import Chat
from transformer_jax.runs.comparison import compare
from transformer_jax.runs.experiment import Experiment
from transformer_jax.runs.planning import plan
from transformer_jax.runs.predictor import Predictor
from transformer_jax.runs.train import Run
from transformer_jax.sharding import MeshConfig, make_mesh, shard_batch
from transformer_jax.tasks.base import Loss, Task
from transformer_jax.tasks.text.encoder_task import EncoderTask
from transformer_jax.training.callbacks import TrainingEvent
from transformer_jax.utils.flax import nnx

Rngs = nnx.Rngs

__all__ = [  # noqa: RUF022
    # Training and running
    "train", "branch", "evaluate", "load", "export", "plan", "compare", "tune_process",
    "harness_model",
    "Run", "Predictor", "Chat", "AttentionMaps", "UserError",
    # A loop of your own
    "prepare", "Experiment", "Config", "load_config", "Tokenizer", "generate",
    "MeshConfig", "make_mesh", "shard_batch",
    # Extending
    "Task", "EncoderTask", "Loss", "read_all", "register_attention", "Family", "TrainingEvent",
    "register_feed_forward", "register_norm", "register_mixer",
    # Models
    "ModelConfig", "EncoderDecoder", "LanguageModel", "TextEncoder", "Encoder", "Decoder", "Rngs",
    "RecurrentEncoderDecoder", "VisionTransformer", "Swin", "Detr", "SpeechToText", "Forecaster",
    # Layers
    "scaled_dot_product_attention", "MultiHeadAttention", "FeedForward", "LayerNorm", "RMSNorm",
    "Linear", "Block", "EncoderBlock", "DecoderBlock", "BahdanauAttention", "LuongAttention",
    "Mask", "causal_mask", "padding_mask", "segment_mask",
    "sinusoidal_positions", "rotary_positions", "LearnedPositions", "alibi",
]  # fmt: skip
