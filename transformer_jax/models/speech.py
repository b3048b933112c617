"""Whisper (Radford et al., 2023): an encoder-decoder whose source is a spectrogram."""

from typing import ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from transformer_jax.hardware.compute import DEFAULT, Compute
from transformer_jax.layers.attention.kv_cache import Source
from transformer_jax.layers.attention.multi_head import Vectors
from transformer_jax.layers.convolution import Convolution
from transformer_jax.layers.dropout import Key, dropout, split
from transformer_jax.layers.positions import LearnedPositions, sinusoidal_positions
from transformer_jax.models.config import ModelConfig
from transformer_jax.models.cost import Pass, Work
from transformer_jax.models.settings import GENERATOR, UsedSettings, text_settings, uses
from transformer_jax.models.stack import Stack, positions_of
from transformer_jax.models.text import Generator, Ids, Logits
from transformer_jax.utils.flax import nnx

Sound = Float[Array, "batch frames mel_bins"]


class SpeechToText(Generator):
    """Whisper's architecture: an encoder of spectrograms, and a decoder of text.

    Example:
        listener = tj.SpeechToText(shape.replace(sound_tokens=8), 100, rngs=rngs)
        logits = listener(jnp.zeros((2, 16, 80)), ids)  # [2, 5, 100]
    """

    has_encoder: ClassVar[bool] = True

    def __init__(
        self, config: ModelConfig, vocabulary: int, *, rngs: nnx.Rngs, compute: Compute = DEFAULT
    ) -> None:
        super().__init__(config, vocabulary, True, compute, rngs)
        width = config.width
        times = LearnedPositions(config.sound_tokens, width, rngs=rngs)
        times.table[...] = sinusoidal_positions(jnp.arange(config.sound_tokens), width, "halves")
        self.encoder_stem = nnx.Dict(
            first=Convolution(config.mel_bins, width, (3,), compute=compute, rngs=rngs),
            second=Convolution(width, width, (3,), 2, compute=compute, rngs=rngs),
            times=times,
        )
        self.encoder = Stack(config, compute=compute, rngs=rngs)

    def __call__(self, sound: Sound, ids: Ids) -> Logits:
        """Returns the logits of each next token of the text.

        Args:
            sound: Log-mel spectrograms, of [batch, frames, mel_bins].
        """
        return self.logits(self.hidden(self.encode(sound), ids))

    def encode(self, sound: Sound, dropout_key: Key = None) -> Vectors:
        stem, keys = self.encoder_stem, split(dropout_key, 2)
        x = jax.nn.gelu(stem.second(jax.nn.gelu(stem.first(sound), False)), False)
        x += jax.lax.stop_gradient(stem.times(positions_of(x, None)))  # They are fixed sinusoids.
        return self.encoder(dropout(x, self.config.dropout, keys[0]), dropout_key=keys[1])

    def hidden(self, encoded: Vectors, ids: Ids, dropout_key: Key = None) -> Vectors:
        """Padding may only follow the ids, where no real token sees it."""
        keys = split(dropout_key, 2)
        x = self._embed(self.decoder_stem, ids, positions_of(ids, None), keys[0])
        return self.decoder(x, None, encoded, ids=ids, dropout_key=keys[1])

    def read_source(
        self, encoded: Vectors, mask: Bool[Array, "slots length"]
    ) -> tuple[Source, ...]:
        """It takes the encoder's output, which detecting the language has needed already."""
        return (self.decoder.project_source(encoded, mask),)

    @staticmethod
    def settings(config: ModelConfig) -> UsedSettings:
        return text_settings(config) | GENERATOR | uses("decoder_layers mel_bins sound_tokens")

    @staticmethod
    def work(config: ModelConfig, outputs: int, target: int) -> Work:
        source = config.sound_tokens
        passes = Pass(config.layers, source), Pass(config.num_decoder_layers, target, source)
        stem = 18 * source * config.width * (2 * config.mel_bins + config.width)
        return Work(config, outputs, passes, stem)
