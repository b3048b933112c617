"""An accelerator's arithmetic, rehearsed on a CPU, and the table of devices."""

import dataclasses
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import transformer_jax as tj
from tests import tiny
from transformer_jax import sharding
from transformer_jax.hardware import devices
from transformer_jax.hardware.compute import Compute, ComputeConfig
from transformer_jax.layers.linear import product
from transformer_jax.models.blueprint import weights_of
from transformer_jax.tasks.loss import token_loss

GPU = Compute(jnp.bfloat16, arithmetic="gpu")
SHAPES = {
    "llama": {"kv_heads": 2, "gated": True, "activation": "silu", "tie_embeddings": False},
    "gpt2": {"norm": "layer", "positions": "learned", "attention_bias": True, "output_bias": True},
    "2017": {
        "norm": "layer",
        "norm_place": "post",
        "activation": "relu",
        "feed_forward_bias": True,
    },
    "window": {"attention": "window,full", "window": 5, "qk_norm": True, "lora_rank": 2},
    "t5": {"positions": "relative"},
}


def loss_and_gradient(compute, **settings):
    model = tiny.model(compute=compute, heads=2, **settings)
    ids, segments = tiny.ids(4, 24), np.tile(np.repeat([1, 2, 0], [9, 11, 4]), (4, 1))

    def loss(model):
        output = model.output_layer(model.hidden(ids, segments))
        return token_loss(output, tiny.ids(4, 24, seed=1), np.float32(segments > 0)).objective

    options = {"xla_allow_excess_precision": False}
    value, gradient = jax.jit(jax.value_and_grad(loss), compiler_options=options)(model)
    assert {x.dtype for x in weights_of(gradient).values()} == {np.dtype("float32")}
    return float(value), np.concatenate([np.ravel(x) for x in weights_of(gradient).values()])


def assert_close(found, expected, tolerance):
    assert found[0] == pytest.approx(expected[0], rel=tolerance / 5)
    assert np.linalg.norm(found[1] - expected[1]) < tolerance * np.linalg.norm(expected[1])


@pytest.mark.parametrize("shape", SHAPES)
def test_a_gpus_arithmetic_gives_float32s_loss_and_gradient_up_to_rounding(shape):
    found, expected = (loss_and_gradient(c, **SHAPES[shape]) for c in (GPU, Compute()))
    assert found[0] != expected[0]
    assert_close(found, expected, 0.08)


@pytest.mark.parametrize(
    "changes", [{"remat": True}, {"remat": "feed_forward"}, {"scan": True}, {"dtype": jnp.float16}]
)
def test_recomputing_scanning_and_float16_keep_a_gpus_gradient(changes):
    found = loss_and_gradient(dataclasses.replace(GPU, **changes), **SHAPES["llama"])
    assert_close(found, loss_and_gradient(Compute(), **SHAPES["llama"]), 0.08)


def test_each_recomputation_policy_keeps_less_than_the_one_before():
    def kept(remat):
        model = tiny.model(compute=dataclasses.replace(GPU, remat=remat), heads=2)
        backward = jax.eval_shape(lambda: jax.vjp(lambda m: m.hidden(tiny.ids(64, 8)), model)[1])
        return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(backward))

    assert kept(False) > 1.2 * kept("feed_forward") > 1.2**2 * kept(True)


def test_a_residual_stream_past_float16s_range_stays_finite():
    def logits(compute):
        model = tiny.model(compute=compute, heads=2, gated=True)
        for block in model.decoder.blocks:  # Flan-T5's branches reach some 100,000.
            block.feed_forward.down.kernel[...] *= 30_000
        return jax.jit(lambda model: model(tiny.ids(2, 8)))(model)

    half = Compute(jnp.float16, arithmetic="gpu")
    np.testing.assert_allclose(logits(half), logits(Compute()), atol=0.05, equal_nan=False)


@pytest.mark.parametrize("device", ["h100", "v5e"])
def test_float32_on_an_accelerator_asks_for_unrounded_products(device):
    compute, x = Compute(target=devices.by_name(device)), jnp.ones((2, 2))
    assert "HIGHEST" in jax.jit(lambda x: product("ij,jk->ik", x, x, compute)).lower(x).as_text()


@pytest.mark.parametrize(
    ("device", "training", "running"),
    [
        ("t4", "float16", "float32"),
        ("a100", "bfloat16", "bfloat16"),
        ("v3", "bfloat16", "bfloat16"),
    ],
)
def test_each_device_gets_the_fastest_safe_type(device, training, running):
    target = devices.by_name(device)
    found = (ComputeConfig().resolve("auto", 64, training=t, target=target) for t in (True, False))
    assert [compute.dtype.__name__ for compute in found] == [training, running]


def test_a_run_decodes_with_its_matrices_in_the_compute_type(translation_run):
    loaded = tj.load(translation_run, {"compute.arithmetic": "gpu"})
    kinds = {(x.ndim, x.dtype.name) for x in weights_of(loaded.model).values()}
    assert kinds == {(1, "float32"), (2, "bfloat16")}
    assert isinstance(loaded("The dog sees a cat.", beams=2), str)


@pytest.mark.hub
def test_flan_t5_trains_in_float16_as_on_a_t4(pairs_file, tmp_path):
    settings = {"model.pretrained": "google/flan-t5-small", "data.train": pairs_file}
    settings |= {"train.batch_size": 2, "compute.arithmetic": "gpu"}
    results = []
    for precision in ("float16", "float32"):
        experiment = tj.prepare("translation", settings | {"precision": precision})
        trainer = experiment.trainer(tj.make_mesh())
        state = trainer.initial_state(experiment.pretrained_weights(trainer))
        results.append(trainer.train_step(state, next(experiment.batches()))[1])
    assert results[0].total == pytest.approx(float(results[1].total), rel=0.02)
    assert results[0].gradient_norm == pytest.approx(float(results[1].gradient_norm), rel=0.05)


@pytest.mark.parametrize(
    ("kind", "teraflops"),
    [
        ("TPU v5e", 197),
        ("TPU v5 lite", 197),
        ("TPU v5", 459),
        ("TPU v4 lite", 137),
        ("NVIDIA L40", 181),
        ("NVIDIA L4", 121),
        ("NVIDIA RTX A1000", None),
    ],
)
def test_a_devices_peak_rate_goes_by_its_whole_name(kind, teraflops):
    assert getattr(devices.by_kind(kind), "teraflops", None) == teraflops


@pytest.mark.parametrize(("shape", "axis"), [((2, 4, 1), 0), ((1, 4, 2), 1)])
def test_slices_divide_the_quietest_axis_of_a_mesh(shape, axis):
    chips = [
        types.SimpleNamespace(
            id=4 * part + i,
            platform="tpu",
            device_kind="TPU v5 lite",
            slice_index=part,
            process_index=part,
            coords=(i % 2, i // 2, 0),
            core_on_chip=0,
        )
        for part in range(2)
        for i in range(4)
    ]
    grid = sharding._tpu_grid(shape, chips)
    assert sorted(chip.id for chip in grid.flat) == list(range(8))
    halves = np.split(np.vectorize(lambda chip: chip.slice_index)(grid), 2, axis)
    assert [set(half.flat) for half in halves] == [{0}, {1}]
