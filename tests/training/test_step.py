import jax
import jax.numpy as jnp
import numpy as np
import pytest

import transformer_jax as tj
from tests import tiny


@pytest.fixture
def start(documents_file):
    def make(**changes):
        settings = {"data.train": documents_file, **tiny.SETTINGS, **changes}
        experiment = tj.prepare("language-model", settings)
        return experiment.trainer(tj.make_mesh()), next(experiment.batches())

    return make


def test_a_batch_without_targets_gives_no_nan(start):
    trainer, batch = start()
    state, result = trainer.train_step(trainer.initial_state(), jax.tree.map(np.zeros_like, batch))
    assert result.finite
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(state))


def test_the_memory_of_accumulation_does_not_grow_with_the_microbatches(start):
    def buffers(microbatches):
        trainer, batch = start(train={"accumulate": microbatches, "batch_size": 4 * microbatches})
        compiled = trainer.train_step.lower(trainer.abstract_state, batch).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert buffers(16) < 1.1 * buffers(2)


def test_the_average_follows_the_weights_by_its_decay(start):
    trainer, batch = start(train={"average": 0.75})
    state = trainer.initial_state()._replace(step=jnp.int32(100))
    before = np.array(state.average["embedding.table"])
    state, _ = trainer.train_step(state, batch)
    after = state.weights["embedding.table"]
    assert not np.allclose(before, after)
    np.testing.assert_allclose(
        state.eval_weights["embedding.table"], 0.75 * before + 0.25 * after, atol=1e-6
    )


def test_an_overflow_in_float16_skips_the_step_and_halves_the_scale(start):
    trainer, batch = start(precision="float16")
    state = trainer.initial_state()._replace(loss_scale=jnp.float32(2**30))
    before = jax.tree.map(np.array, state.weights)
    state, result = trainer.train_step(state, batch)
    assert (result.finite, state.step, state.loss_scale) == (True, 1, 2**29)
    assert all(np.array_equal(before[name], x) for name, x in state.weights.items())

    state, _ = trainer.train_step(
        state._replace(loss_scale=jnp.float32(4), calm_steps=jnp.int32(499)), batch
    )
    assert state.loss_scale == 8
    assert not np.array_equal(before["embedding.table"], state.weights["embedding.table"])


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_mixed_precision_follows_float32(language_run, documents_file, tmp_path, precision):
    changes = {"precision": precision, "compute.deterministic": True}
    run = tiny.train("language-model", tmp_path, documents_file, changes)
    found, expected = ([row["loss"] for row in r.metrics] for r in (run, language_run))
    assert found != expected
    np.testing.assert_allclose(found, expected, atol=0.05)
