"""Tells when Whisper has invented text for a sound that holds no speech."""

import zlib
from collections.abc import Callable

import numpy as np
from jaxtyping import Int

from transformer_jax.data.formats.sound import RATE, Samples
from transformer_jax.data.tokenizers.tokenizer import Tokenizer

TOKEN_NAMES = ("<|nospeech|>", "<|nocaptions|>")
# These three are the thresholds that Whisper's authors use.
NO_SPEECH_PROBABILITY = 0.6
MIN_MEAN_LOGPROB = -1.0
MAX_COMPRESSION_RATIO = 2.4
STEADY_NO_SPEECH_PROBABILITY = 0.3
"""The threshold for a sound of constant loudness, which speech never has."""
FRAME = RATE // 20


def token_ids(tokenizer: Tokenizer) -> Int[np.ndarray, "tokens"]:
    """The no-speech token, under whichever name the model has it."""
    return np.array([tokenizer.special[n] for n in TOKEN_NAMES if n in tokenizer.special], int)


def is_doubtful(samples: Samples, no_speech_probability: float) -> bool:
    """Whether the sound may hold no speech. Under a second, the model hears too little to tell."""
    if len(samples) < RATE:
        return False
    threshold = STEADY_NO_SPEECH_PROBABILITY if _is_steady(samples) else NO_SPEECH_PROBABILITY
    return bool(no_speech_probability > threshold)


def is_invented(samples: Samples, text: str, mean_logprob: Callable[[], float]) -> bool:
    """For a doubtful sound: whether it is steady, or its text is repetitive or improbable."""
    repeats = len(text.encode()) > MAX_COMPRESSION_RATIO * len(zlib.compress(text.encode()))
    return _is_steady(samples) or repeats or mean_logprob() < MIN_MEAN_LOGPROB


def _is_steady(samples: Samples) -> bool:
    """No twentieth of a second is twice as loud as the median one."""
    loudness = samples[: len(samples) // FRAME * FRAME].reshape(-1, FRAME).std(axis=1)
    return bool(loudness.max() < 2 * np.median(loudness))
