import numpy as np
import pytest

import transformer_jax as tj
from tests import tiny


@pytest.mark.parametrize("positions", ["none", "sinusoidal", "learned"])
def test_an_encoder_tells_the_order_of_its_input_by_its_positions(positions):
    encoder, x = tj.Encoder(1, 8, 2, positions=positions, rngs=tj.Rngs(0)), tiny.normal(1, 3, 8)
    ignores_order = np.allclose(encoder(x[:, ::-1])[:, ::-1], encoder(x), atol=1e-5)
    assert ignores_order == (positions == "none")


def test_a_decoder_block_keeps_a_mask_s_window():
    block, x = tj.DecoderBlock(8, 2, rngs=tj.Rngs(0)), tiny.normal(1, 5, 8)
    changed = np.concatenate([tiny.normal(1, 1, 8, seed=1), x[:, 1:]], axis=1)
    a, b = (block(y, x, mask=tj.Mask(causal=True, window=2)) for y in (x, changed))
    np.testing.assert_allclose(a[:, 2:], b[:, 2:], atol=1e-6)
    assert not np.allclose(a[:, 1], b[:, 1], atol=1e-6)


def test_a_new_speech_model_has_sinusoids_for_its_times():
    config = tj.ModelConfig(layers=1, width=8, heads=2, sound_tokens=4)
    table = tj.SpeechToText(config, 11, rngs=tj.Rngs(0)).encoder_stem.times.table[...]
    np.testing.assert_allclose(table[:, 0], np.sin(np.arange(4)), atol=1e-6)
