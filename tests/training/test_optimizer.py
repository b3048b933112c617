import jax
import numpy as np
import optax
import pytest

import transformer_jax as tj
from tests import tiny
from transformer_jax.layers.parameters import Role
from transformer_jax.training.optimizer import OptimizerConfig, make_optimizer, make_schedule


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


@pytest.mark.parametrize("momentum", [0.5, 0.9])
def test_muon_in_stacks_equals_optaxs_matrix_by_matrix_over_several_steps(momentum):
    def tree(seed):
        shapes = {"a": (4, 8), "b": (8, 4), "c": (4, 8)}
        return {n: tiny.normal(*s, seed=seed + i) for i, (n, s) in enumerate(shapes.items())}

    config = OptimizerConfig(
        name="muon", learning_rate=0.1, momentum=momentum, schedule="constant", warmup=0, clip=0
    )
    ours = make_optimizer(config, 10, roles=dict.fromkeys(tree(0), Role.BLOCK_MATRIX))
    axes = dict.fromkeys(tree(0), optax.contrib.MuonDimensionNumbers(1, 0))
    # Optax's own momentum corrects its bias, which the published Muon does not. So Optax only
    # orthogonalises, and Nesterov's momentum is written out here.
    theirs = optax.contrib.muon(0.25, beta=0, muon_weight_dimension_numbers=axes)
    update, orthogonalise = jax.jit(ours.update), jax.jit(theirs.update)
    state, velocity = ours.init(tree(0)), dict.fromkeys(tree(0), 0)
    for gradients in map(tree, (5, 10, 15)):
        found, state = update(gradients, state, tree(0))
        velocity = {n: momentum * velocity[n] + g for n, g in gradients.items()}
        ahead = {n: momentum * velocity[n] + g for n, g in gradients.items()}
        expected = orthogonalise(ahead, theirs.init(tree(0)), tree(0))[0]
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), found, expected)


def test_roles_and_not_names_or_ranks_choose_muon_and_weight_decay():
    roles = {"blocks.a": Role.TOKEN_TABLE, "b": Role.BLOCK_MATRIX, "c": Role.VECTOR, "d": Role.LORA}
    weights = dict.fromkeys(roles, np.ones((2, 2), np.float32))
    config = OptimizerConfig(name="muon", learning_rate=1, weight_decay=0.5, warmup=0)
    optimizer = make_optimizer(config, 10, roles=roles)
    zeros = optax.tree.zeros_like(weights)
    updates = jax.jit(optimizer.update)(zeros, optimizer.init(weights), weights)[0]
    decay = {name: -float(x[0, 0]) for name, x in updates.items()}
    assert decay == {"blocks.a": 0.5, "b": 0.5 * 2.5, "c": 0, "d": 0.5 * 2.5}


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
