import jax
import numpy as np
import pytest

import transformer_jax as tj
from tests import tiny
from tests.parity.compare import FIXTURES
from transformer_jax.hardware.compute import DEFAULT
from transformer_jax.layers.int8 import Int8Matrix
from transformer_jax.layers.linear import project


def relative_error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("inputs", [64, 24, 7])
def test_products_and_rows_are_the_matrixs_within_a_hundredth(inputs):
    x, matrix = tiny.normal(9, inputs), tiny.normal(40, inputs, seed=1)
    x[0], matrix[:, 0] = 0, 3
    rounded = Int8Matrix.of(matrix)
    assert rounded.values.dtype == np.int8
    assert relative_error(project(x, rounded, DEFAULT), x @ matrix.T) < 0.01
    assert relative_error(rounded.rows(np.arange(40)), matrix) < 0.01
    assert np.isnan(rounded.rows(np.array([-1, 40]))).all()


def test_a_huge_feature_with_small_weights_does_not_drown_the_others():
    x, matrix = tiny.normal(5, 64), tiny.normal(40, 64, seed=1)
    x[:, 3], matrix[:, 3] = 500, 0.5 + matrix[:, 3] / 500
    assert (
        relative_error(project(x, Int8Matrix.of(matrix), DEFAULT) - 250, x @ matrix.T - 250) < 0.02
    )


def test_a_row_does_not_depend_on_its_neighbours():
    x, rounded = tiny.normal(3, 64), Int8Matrix.of(tiny.normal(40, 64, seed=1))
    beside = project(x * np.float32([[1], [1000], [0]]), rounded, DEFAULT)
    np.testing.assert_allclose(beside[0], project(x, rounded, DEFAULT)[0], rtol=1e-6)


def test_a_run_takes_less_memory_and_scores_as_in_float32(translation_run):
    exact, small = (tj.load(translation_run, {"precision": kind}) for kind in ("float32", "int8"))
    sizes = [sum(x.nbytes for x in jax.tree.leaves(one.model)) for one in (exact, small)]
    assert sizes[1] < sizes[0] / 2
    assert small.evaluate()["perplexity"] == pytest.approx(exact.evaluate()["perplexity"], rel=0.02)


def test_a_published_model_decodes_one_row_and_cannot_be_exported(tmp_path):
    exact, small = (tj.load(FIXTURES / "gpt2", {"precision": kind}) for kind in ("float32", "int8"))
    ids = tiny.ids(1, 9)
    logits = exact.model(ids)
    assert relative_error(small.model(ids), logits) < 0.05
    assert tj.generate(small.model, ids, max_new_tokens=2).tokens[0, 0] == logits[0, -1].argmax()
    with pytest.raises(tj.UserError, match="Leave precision=int8 out"):
        small.export(tmp_path)
