import jax
import numpy as np
import optax
import pytest

import transformer_jax as tj
from tests import tiny
from transformer_jax.models.blueprint import weights_of
from transformer_jax.training.optimizer import (
    OptimizerConfig,
    make_optimizer,
    make_schedule,
    optimizer_of,
)


@pytest.mark.parametrize(
    ("preset", "width"), [("transformer-base", 512), ("transformer-big", 1024)]
)
def test_the_papers_presets_have_the_papers_schedule(preset, width):
    schedule = make_schedule(tj.load_config(preset).optimizer, 100_000)
    for step in (1, 100, 4000, 4001, 90_000):
        expected = width**-0.5 * min(step**-0.5, step * 4000**-1.5)
        assert schedule(step - 1) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("trapezoid", {0: 0.1, 9: 1, 40: 1, 70: 0.55, 100: 0.1}),
        ("cosine", {50: 0.55, 100: 0.1}),
        ("constant", {4: 0.5, 99: 1}),
    ],
)
def test_schedules_have_their_shapes(name, expected):
    config = OptimizerConfig(schedule=name, learning_rate=1, warmup=10, floor=0.1)
    assert {step: make_schedule(config, 100)(step) for step in expected} == pytest.approx(expected)


def test_muon_takes_the_blocks_matrices_and_nothing_else():
    model = tiny.model(positions="learned", tie_embeddings=False, attention_bias=True)
    labels = optimizer_of(weights_of(model))
    assert {n for n in labels if labels[n] == "muon"} == {n for n in labels if "kernel" in n}


def test_muon_in_stacks_equals_optaxs_matrix_by_matrix():
    def tree(seed):
        shapes = {"blocks.0": (4, 8), "blocks.1": (8, 4), "blocks.2": (4, 8)}
        return {n: tiny.normal(*s, seed=seed + i) for i, (n, s) in enumerate(shapes.items())}

    config = OptimizerConfig(name="muon", learning_rate=0.1, schedule="constant", warmup=0, clip=0)
    axes = optax.contrib.MuonDimensionNumbers(reduction_axis=1, output_axis=0)
    theirs = optax.contrib.muon(
        0.25, beta=0.9, muon_weight_dimension_numbers=dict.fromkeys(tree(0), axes)
    )
    found, expected = (
        optimizer.update(tree(5), optimizer.init(tree(0)), tree(0))[0]
        for optimizer in (make_optimizer(config, 10), theirs)
    )
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), found, expected)


def test_adamw_equals_optaxs_with_clipping_and_decay_on_matrices_only():
    config = OptimizerConfig(weight_decay=0.5, schedule="constant", warmup=0)
    adamw = optax.adamw(1e-3, 0.9, 0.98, weight_decay=0.5, mask={"w": True, "b": False})
    results = []
    for optimizer in (make_optimizer(config, 9), optax.chain(optax.clip_by_global_norm(1), adamw)):
        weights = {"w": tiny.normal(3, 3), "b": tiny.normal(3)}
        state = optimizer.init(weights)
        for size in (100, 0.01):
            updates, state = optimizer.update(optax.tree.scale(size, weights), state, weights)
            weights = optax.apply_updates(weights, updates)
        results.append(weights)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-7), *results)
