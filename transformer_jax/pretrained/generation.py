"""`generation_config.json` and our `decode` settings, in both directions."""

from typing import Any

import numpy as np

from transformer_jax.errors import UserError
from transformer_jax.inference.config import DecodeConfig
from transformer_jax.pretrained.family import Json

KEYS = {
    "beams": "num_beams",
    "length_penalty": "length_penalty",
    "early_stopping": "early_stopping",
    "renormalize": "renormalize_logits",
    "max_new_tokens": "max_new_tokens",
    "max_length": "max_length",
    "min_new_tokens": "min_new_tokens",
    "min_length": "min_length",
    "repetition_penalty": "repetition_penalty",
    "no_repeat_ngram_size": "no_repeat_ngram_size",
    "forced_first_token": "forced_bos_token_id",
    "forced_last_token": "forced_eos_token_id",
    "end_tokens": "eos_token_id",
    "banned_tokens": "suppress_tokens",
    "banned_first_tokens": "begin_suppress_tokens",
}
SAMPLING = {"temperature": 1.0, "top_k": 50, "top_p": None}
UNSUPPORTED = {
    **dict.fromkeys(("typical_p", "encoder_repetition_penalty", "num_beam_groups"), 1),
    **dict.fromkeys(("num_return_sequences", "guidance_scale"), 1),
    **dict.fromkeys(("min_p", "top_h", "epsilon_cutoff", "eta_cutoff", "penalty_alpha"), 0),
    "encoder_no_repeat_ngram_size": 0,
    **dict.fromkeys(("force_words_ids", "sequence_bias")),
    **dict.fromkeys(("forced_decoder_ids", "dola_layers")),
    "exponential_decay_length_penalty": None,
}
"""Settings that we do not implement, each with the value at which it does nothing."""


def decode_settings(config: Json) -> dict[str, Any]:
    values = {key: value for key, value in config.items() if value not in (None, [])}
    unsupported = [
        key for key, neutral in UNSUPPORTED.items() if values.get(key, neutral) != neutral
    ]
    if values.get("do_sample") and values.get("num_beams", 1) > 1:
        unsupported.append("do_sample with num_beams")
    bad_words = values.get("bad_words_ids", [])
    if any(len(ids) != 1 for ids in bad_words):
        unsupported.append("bad_words_ids of several tokens")
    if unsupported:
        raise UserError(
            f"This model's generation settings use {unsupported[0]}, which transformer-jax does "
            "not support. Remove it from generation_config.json in a copy of the model's folder."
        )
    settings = {"early_stopping": False, "banned_tokens": ()}
    settings |= {ours: values[key] for ours, key in KEYS.items() if key in values}
    ends = np.ravel(values.get("eos_token_id", [])).tolist()  # transformers never bans these.
    if banned := [token for (token,) in bad_words if token not in ends]:
        settings["banned_tokens"] = (*values.get("suppress_tokens", ()), *banned)
    if "max_new_tokens" in settings:
        settings.pop("max_length", None)
    if "stop_strings" in values:  # They are not exported, since transformers keeps them in a text.
        settings["stop"] = values["stop_strings"]
    if values.get("do_sample"):
        settings |= {key: values.get(key, default) for key, default in SAMPLING.items()}
    return settings


def generation_config(decode: DecodeConfig) -> dict[str, Any]:
    defaults = DecodeConfig(early_stopping=False)
    config = {
        key: v
        for ours, key in KEYS.items()
        if (v := getattr(decode, ours)) != getattr(defaults, ours)
    }
    if decode.beams == 1:
        config = {k: v for k, v in config.items() if k not in ("early_stopping", "length_penalty")}
    if decode.temperature:
        config |= {"do_sample": True, "temperature": decode.temperature}
        config |= {"top_k": decode.top_k or 0, "top_p": decode.top_p or 1.0}
    return {key: value for key, value in config.items() if value != ()}
