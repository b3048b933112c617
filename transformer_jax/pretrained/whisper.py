"""Whisper."""

from collections.abc import Callable
from typing import Any

from transformer_jax.errors import UserError
from transformer_jax.models.config import ModelConfig
from transformer_jax.pretrained import preprocessing
from transformer_jax.pretrained.bart import PARTS, TwoStacks, shape_keys
from transformer_jax.pretrained.family import Json, blocks
from transformer_jax.pretrained.vit import PRE_NORM

GENERATION = "generation_config.json"
SPECTRUM = {"sampling_rate": 16_000, "hop_length": 160, "n_fft": 400}
PROMPTS = ("no_timestamps_token_id", "is_multilingual", "lang_to_id", "task_to_id")


class Whisper(TwoStacks):
    name, base = "whisper", "model."
    architectures = {"speech-recognition": "WhisperForConditionalGeneration"}
    fixed = PRE_NORM | {"positions": "learned", "key_bias": False}
    keys = shape_keys(4, 384, 6, 1536, "gelu") | {
        "vocabulary": ("vocab_size", 51865),
        "context": ("max_target_positions", 448),
        "sound_tokens": ("max_source_positions", 1500),
        "mel_bins": ("num_mel_bins", 80),
        "tie_embeddings": ("tie_word_embeddings", True),
        "dropout": ("dropout", 0.0),
    }
    only = {"scale_embedding": False}
    modules = {
        "embedding": "~decoder.embed_tokens",
        "encoder_stem.first": "~encoder.conv1",
        "encoder_stem.second": "~encoder.conv2",
        "encoder_stem.times": "~encoder.embed_positions",
        "decoder_stem.positions": "~decoder.embed_positions",
        **blocks("encoder", "~encoder.layers", PARTS),
        **blocks("decoder", "~decoder.layers", PARTS),
        "encoder.norm": "~encoder.layer_norm",
        "decoder.norm": "~decoder.layer_norm",
        "output": "proj_out",
    }
    own_generation = ("forced_decoder_ids",)  # The task builds the prompt.

    def facts(self, read: Callable[[str], Json]) -> dict[str, Any]:
        for key, value in SPECTRUM.items():
            if (found := read(preprocessing.FILE).get(key, value)) != value:
                raise self.unsupported(key, found)
        generation = read(GENERATION)
        if PROMPTS[0] not in generation:
            raise UserError(
                f"This whisper model's {GENERATION} lacks {PROMPTS[0]}. Copy that file from the "
                "model that it was trained from."
            )
        return {"prompts": {key: generation[key] for key in PROMPTS if key in generation}}

    def files(self, model: ModelConfig, facts: Json) -> dict[str, Any]:
        sizes = {"feature_size": model.mel_bins, "chunk_length": model.sound_tokens // 50}
        extractor = {"feature_extractor_type": "WhisperFeatureExtractor", **SPECTRUM, **sizes}
        return {preprocessing.FILE: extractor, GENERATION: facts["prompts"]}
