"""Real steps, compiled for H100s by XLA's CUDA plug-in."""

import json
import re

import jax
import jax.numpy as jnp
import pytest

import transformer_jax as tj
from tests import tiny
from transformer_jax.hardware import devices
from transformer_jax.hardware.compute import Compute
from transformer_jax.runs import planning
from transformer_jax.runs.planning import h100, roofline

pytestmark = pytest.mark.cuda
SMALL = {"model.layers": 1, "train.batch_size": 16, "train.accumulate": 1}


def compiled(preset, settings, folder, count=1):
    plan = tj.plan(preset, SMALL | settings, device="h100", devices=count, hlo=folder / "step.hlo")
    assert plan["method"] == "compiler"
    return plan, (folder / "step.hlo").read_text()


@pytest.mark.parametrize("preset", ["gpt2-124m", "transformer-base"])
def test_packed_rows_get_fused_attention_without_a_mask_and_16_bit_products(preset, tmp_path):
    plan, hlo = compiled(preset, {}, tmp_path)
    assert set(re.findall(r"__cudnn\$(\w+)", hlo)) == {"fmhaSoftmax", "fmhaSoftmaxBackward"}
    assert set(plan["kernels"]) == {"products", "attention", "other"}
    assert plan["bytes_exchanged"] == 0
    assert plan["tokens_per_second"] == plan["tokens_per_step"] / plan["step_seconds"]
    assert "XLA compiled" in planning.describe(plan)


def test_eight_devices_gather_each_weight_in_16_bits_and_scatter_its_gradient_once(tmp_path):
    settings = {"mesh.fsdp": 8, "train.batch_size": 128, "model.tie_embeddings": True}
    plan, _ = compiled("llama-1b", settings, tmp_path, 8)
    table = 32_000 * 2048  # It is also gathered in float32, and scattered, for the input.
    assert 6 * plan["parameters"] <= plan["bytes_exchanged"] < 6.1 * plan["parameters"] + 8 * table


def test_llama_1b_fits_eight_devices_with_rows_of_131072_tokens(tmp_path):
    settings = {"model.context": 131_072, "mesh.context": 8, "train.batch_size": 1}
    plan, hlo = compiled("llama-1b", settings | {"model.layers": 22}, tmp_path, 8)
    assert plan["fits"] and plan["attention_kernel"] == "cudnn_packed"
    assert "all-to-all" in hlo
    assert not re.search(r"\[(1,)?131072,(2048|5632)\]", hlo)  # No device has a row's activations.


def test_two_of_sixteen_experts_take_about_the_products_of_the_dense_model(tmp_path):
    def seconds(settings):
        plan = compiled("gpt2-124m", settings | {"data.vocabulary": 512}, tmp_path)[0]
        return plan["kernels"]["products"]["seconds"]

    assert seconds({"model.experts": 16, "model.feed_forward": 1536}) < 1.5 * seconds({})


def test_no_device_gathers_the_experts_of_another(tmp_path):
    settings = {"model.experts": 16, "mesh.expert": 4, "mesh.fsdp": 2, "optimizer.name": "muon"}
    _, hlo = compiled("llama-1b", settings, tmp_path, 8)
    assert "bf16[4,5632,2048]" in hlo and "[16,5632," not in hlo


def test_memory_is_linear_in_the_context(tmp_path):
    def temporary(context):
        settings = {"model.context": context, "train.batch_size": 1, "data.vocabulary": 512}
        return compiled("gpt2-124m", settings, tmp_path)[0]["bytes_per_device"]["temporary"]

    assert temporary(32_768) < 2.1 * temporary(16_384)


@pytest.mark.parametrize("experts", [0, 16])
def test_a_decoded_token_reads_each_of_its_weights_once_in_16_bits(experts):
    config = tj.load_config("llama-1b", {"model.layers": 2, "model.experts": experts})
    compute = Compute(jnp.bfloat16, target=devices.by_name("h100"))
    model = jax.eval_shape(
        lambda: tj.LanguageModel(config.model, 32_000, compute=compute, rngs=tj.Rngs(0))
    )
    on_card = jax.sharding.SingleDeviceSharding(h100.devices(1)[0])
    model, cache = jax.tree.map(
        lambda x: x.update(dtype=jnp.bfloat16 if x.ndim > 1 else x.dtype, sharding=on_card),
        (model, jax.eval_shape(lambda: model.empty_cache(1, 1, 128))),
    )

    def token(model, cache):
        hidden, cache = model.extend(cache.lengths[:, None], jnp.ones(1, int), cache)
        return model.logits(hidden), cache

    found = roofline.kernels(h100.compile(jax.jit(token, donate_argnums=1), model, cache).text)
    read = (
        sum(2 * x.size // experts if x.ndim == 3 else x.size for x in jax.tree.leaves(model))
        - 32_000 * 2048
    )
    assert sum(kernel.bytes for kernel in found) < 1.05 * 2 * read


def test_planning_starts_no_backend():
    code = (
        "import json, transformer_jax as tj; from jax._src import xla_bridge;"
        "tj.plan('shakespeare', device='h100'); print(json.dumps(list(xla_bridge._backends)))"
    )
    assert json.loads(tiny.finish(tiny.start("-c", code, env={"JAX_PLATFORMS": ""}))[0]) == []
