import jax
import numpy as np

import transformer_jax as tj
from tests import tiny
from transformer_jax.inference.config import DecodeConfig
from transformer_jax.inference.fixed_shapes import FixedShapeSession
from transformer_jax.inference.requests import Request
from transformer_jax.inference.session import Session


def test_outputs_of_other_lengths_compile_nothing_more(caplog):
    model, mesh = tiny.model(tj.EncoderDecoder, layers=1, context=64), tj.make_mesh()

    def lengths(**options):
        decode = DecodeConfig(end_tokens=tuple(range(1, tiny.VOCABULARY)), **options)
        requests = [Request([0], 60, decode, n, np.ones(3 + 7 * n, int)) for n in range(4)]
        FixedShapeSession().run(model, mesh, requests)
        return [len(request.outputs[0].tokens) for request in requests]

    assert max(lengths(repetition_penalty=100)) < 55
    with jax.log_compiles():
        assert min(lengths(min_new_tokens=55)) >= 55
    assert "Compiling" not in caplog.text


def test_an_output_that_passes_the_context_is_written_by_one_program(caplog):
    model = tiny.model(tj.LanguageModel, layers=1, context=24)
    request = Request([1, 2], 120, DecodeConfig(min_new_tokens=120, guess_ahead=False), 0)
    with jax.log_compiles():
        Session().run(model, tj.make_mesh(), [request])
    assert len(request.outputs[0].tokens) == 120
    assert caplog.text.count("Compiling jit(advance)") == 1
