import numpy as np
import pytest

import transformer_jax as tj
from tests import tiny


@pytest.mark.parametrize("positions", ["none", "sinusoidal", "learned"])
def test_an_encoder_tells_the_order_of_its_input_by_its_positions(positions):
    encoder, x = tj.Encoder(1, 8, 2, positions=positions, rngs=tj.Rngs(0)), tiny.normal(1, 3, 8)
    ignores_order = np.allclose(encoder(x[:, ::-1])[:, ::-1], encoder(x), atol=1e-5)
    assert ignores_order == (positions == "none")
