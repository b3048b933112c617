"""A mixture of experts, beside a plain version that runs every expert on every token."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import transformer_jax as tj
from tests import tiny
from transformer_jax.hardware import devices
from transformer_jax.hardware.compute import DEFAULT, Compute
from transformer_jax.layers.experts.dispatch import run_experts
from transformer_jax.layers.int8 import Int8Matrix
from transformer_jax.layers.linear import merge_lora
from transformer_jax.models.blueprint import Blueprint, weights_of
from transformer_jax.training.optimizer import OptimizerConfig, make_optimizer

SETTINGS = {"layers": 1, "experts": 5, "feed_forward": 6, "gated": True, "activation": "silu"}


def mixture(compute=DEFAULT, **settings):
    return tiny.model(compute=compute, **SETTINGS | settings).decoder.blocks[0].feed_forward


def every_expert(experts, x):
    """[tokens, experts, width]"""

    def linear(layer, x):
        y = jnp.einsum("tei,eoi->teo", x, layer.kernel[...])
        return y if layer.bias is None else y + layer.bias[...]

    x = jnp.repeat(x[:, None], 5, axis=1)
    return linear(experts.down, jax.nn.silu(linear(experts.gate, x)) * linear(experts.up, x))


@pytest.mark.parametrize(
    ("tokens", "compute"),
    [(2, DEFAULT), (2, Compute(target=devices.by_name("h100"))), (7, DEFAULT), (150, DEFAULT)],
    ids=["one by one", "one by one, as on a GPU", "all in one product", "overflowing"],
)
def test_outputs_and_gradients_lose_no_token_when_one_expert_gets_them_all(tokens, compute):
    experts = mixture(feed_forward_bias=True).experts
    chosen = np.stack([np.full(tokens, 3), np.resize([0, 4, 5, 4, -1, 4], tokens)], axis=1)
    inputs = experts, tiny.normal(tokens, 16), tiny.normal(tokens, 2, seed=1)

    def plain(experts, x, gates):
        weights = jnp.einsum("tk,tke->te", gates, jax.nn.one_hot(chosen, 5))
        return jnp.einsum("te,tew->tw", weights, every_expert(experts, x))

    def ours(experts, x, gates):
        return run_experts(experts, x, jnp.asarray(chosen), gates, 5, compute)

    def with_gradients(function, *inputs):
        output, pull = jax.vjp(function, *inputs)
        return jax.tree.leaves((output, pull(tiny.normal(tokens, 16, seed=2))))

    found, expected = (jax.jit(with_gradients, static_argnums=0)(f, *inputs) for f in (ours, plain))
    for a, b in zip(found, expected, strict=True):
        np.testing.assert_allclose(a, b, atol=2e-4)


@pytest.mark.parametrize(("active", "normalised"), [(2, True), (1, False)])
def test_padding_gets_no_expert_and_counts_for_no_load(active, normalised):
    layer, x = mixture(active_experts=active), tiny.normal(3, 40, 16)
    real = np.arange(40) < np.array([[40], [9], [0]])
    y, routing = jax.jit(lambda: layer(x, real))()

    probabilities = np.asarray(jax.nn.softmax(x @ layer.router.kernel[...].T))
    is_chosen = probabilities >= np.sort(probabilities)[..., -active, None]
    gates = probabilities * is_chosen
    gates /= gates.sum(axis=-1, keepdims=True) if normalised else 1
    outputs = every_expert(layer.experts, x.reshape(-1, 16)).reshape(3, 40, 5, 16)
    np.testing.assert_allclose(
        y, np.einsum("bte,btew->btw", gates * real[..., None], outputs), atol=1e-4
    )
    for row, count in enumerate([40, 9]):
        shares = is_chosen[row, :count].mean(axis=0) / active
        switch_loss = 5 * shares @ probabilities[row, :count].mean(axis=0)
        np.testing.assert_allclose(routing.loads[row], count * shares, rtol=1e-5)
        np.testing.assert_allclose(routing.imbalance[row], count * switch_loss, rtol=1e-5)
    assert not routing.loads[2].any() and routing.imbalance[2] == 0


def test_the_compiled_arithmetic_follows_the_active_experts():
    def flops(**settings):
        config = tj.ModelConfig(layers=1, width=128, **settings)
        model = Blueprint(lambda rngs: tj.LanguageModel(config, 11, rngs=rngs)).abstract
        step = jax.jit(jax.grad(lambda layer, x: (jax.tree.leaves(layer(x))[0] ** 2).sum(), (0, 1)))
        x = jax.ShapeDtypeStruct((4, 512, 128), "float32")
        compiled = step.lower(model.decoder.blocks[0].feed_forward, x).compile()
        return compiled.cost_analysis()["flops"]

    assert flops(experts=16, feed_forward=256) < 1.3 * flops(feed_forward=512)


def test_a_token_costs_six_flops_for_each_entry_of_the_router_and_its_active_experts():
    def flops(**settings):
        return tj.LanguageModel.work(tj.ModelConfig(layers=3, width=8, **settings), 11, 5).flops()

    router = 6 * 3 * 5 * 8 * 16
    assert flops(experts=16, feed_forward=7) == flops(feed_forward=14) + router


@pytest.mark.parametrize("tokens", [1, 60])
def test_int8_and_bfloat16_experts_stay_near_float32(tokens):
    layer, x = mixture(feed_forward=32), tiny.normal(1, tokens, 16)
    run = jax.jit(lambda layer: layer(x)[0])
    expected = run(layer)
    for rounded in (Int8Matrix.of, lambda matrix: matrix.astype("bfloat16")):
        found = run(jax.tree.map(lambda w, f=rounded: f(w) if w.ndim == 3 else w, layer))
        assert 0 < np.linalg.norm(found - expected) < 0.04 * np.linalg.norm(expected)


def test_a_gradient_passes_experts_whose_weights_are_integers():
    layer = jax.tree.map(lambda w: Int8Matrix.of(w) if w.ndim == 3 else w, mixture())
    gradient = jax.grad(lambda x: layer(x)[0].sum())
    assert jax.eval_shape(gradient, tiny.normal(1, 60, 16)).shape == (1, 60, 16)


def test_each_expert_has_a_lora_update_that_merges_into_it_and_the_router_has_none():
    tuned, plain, x = mixture(lora_rank=2), mixture(), tiny.normal(1, 30, 16)
    weights = weights_of(tuned)
    assert [name for name in weights if "router" in name] == ["router.kernel"]
    plain.router = tuned.router
    for name in ("gate", "up", "down"):
        parts = (weights[f"experts.{name}.{leaf}"] for leaf in ("kernel", "lora_down", "lora_up"))
        getattr(plain.experts, name).kernel.set_value(merge_lora(*parts))
    run = jax.jit(lambda layer: layer(x)[0])
    np.testing.assert_allclose(run(tuned), run(plain), atol=1e-3)


def test_muon_updates_each_expert_as_it_would_a_matrix_by_itself():
    optimizer = make_optimizer(OptimizerConfig(name="muon", clip=0), 10, roles=None)
    config = tj.ModelConfig(**SETTINGS, width=16)
    roles = Blueprint(lambda rngs: tj.LanguageModel(config, 11, rngs=rngs)).roles
    name = "decoder.blocks.0.feed_forward.experts.down.kernel"
    stacked = make_optimizer(OptimizerConfig(name="muon", clip=0), 10, roles=roles)
    gradients = tiny.normal(5, 16, 6) * np.float32([1, 10, 100, 1, 0])[:, None, None]

    def update(optimizer, tree):
        return jax.jit(lambda: optimizer.update(tree, optimizer.init(tree), tree)[0])()

    each = update(optimizer, {f"blocks.{n}": x for n, x in enumerate(gradients)})
    found = update(stacked, {name: gradients})[name]
    np.testing.assert_allclose(found, np.stack(list(each.values())), atol=1e-7)


def test_scanned_and_recomputed_layers_give_the_same_gradients():
    ids, segments = tiny.ids(2, 24), np.sort(tiny.ids(2, 24, vocabulary=3))

    def gradient(compute):
        model = tiny.model(compute=compute, **SETTINGS | {"layers": 2})
        found = jax.jit(jax.grad(lambda model: (model(ids, segments) ** 2).mean()))(model)
        return np.concatenate([np.ravel(x) for x in jax.tree.leaves(found)])

    scanned = dataclasses.replace(DEFAULT, scan=True, remat="feed_forward")
    np.testing.assert_allclose(gradient(scanned), gradient(DEFAULT), atol=1e-4)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"experts": 2, "active_experts": 3}, "active_experts=3 is more than model.experts=2"),
        ({"active_experts": 3}, "model.active_experts would have no effect"),
    ],
)
def test_impossible_mixtures_are_refused(settings, message):
    with pytest.raises(tj.UserError, match=message):
        tj.load_config("language-model", {"model": settings})
