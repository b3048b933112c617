import jax
import pytest

import transformer_jax as tj
from transformer_jax import devices, planning, presets


@pytest.mark.parametrize(("preset", "d"), [("transformer-base", 512), ("transformer-big", 1024)])
def test_the_papers_parameter_counts_follow_the_formula(preset, d):
    attention, feed_forward, norm = 4 * d * d, 2 * d * 4 * d + 4 * d + d, 2 * d
    encoder = attention + feed_forward + 2 * norm
    decoder = 2 * attention + feed_forward + 3 * norm
    assert tj.plan(preset)["parameters"] == 37_000 * d + 6 * encoder + 6 * decoder


@pytest.mark.parametrize(
    ("preset", "published"),
    [("gpt2-124m", 124_439_808), ("llama-1b", 1_100_048_384), ("llama-7b", 6_738_415_616)],
)
def test_large_presets_have_the_published_sizes_and_get_the_fused_kernels(preset, published):
    assert tj.plan(preset)["parameters"] == published
    for device, kernel in (("h100-pcie", "cudnn"), ("v5p", "splash")):
        plan = tj.plan(preset, {"model.layers": 1}, device=device)
        assert plan["attention_kernel"] == kernel


@pytest.mark.parametrize("preset", presets.summaries())
def test_every_preset_can_be_planned(preset):
    plan = tj.plan(preset, {"model.layers": 1, "model.pretrained": None})
    assert 0 < plan["parameters"] < plan["flops_per_step"]


def test_a_plan_shares_the_state_among_the_devices():
    plan = tj.plan("llama-7b", {"mesh.fsdp": 16, "mesh.tensor": 4}, devices=64)
    assert plan["bytes_per_device"]["optimizer"] == pytest.approx(8 * plan["parameters"] / 64, 0.01)
    assert plan["sharding"]["decoder.blocks.*.mixer.query.kernel"]["shard"] == [1024, 256]
    assert "fsdp, tensor" in planning.describe(plan)


@pytest.mark.parametrize("preset", ["translation", "language-model"])
def test_flops_agree_with_the_compilers_count(preset):
    settings = {
        "model.width": 512,
        "model.layers": 1,
        "data.vocabulary": 1000,
        "precision": "float32",
    }
    config = tj.load_config(preset, settings)
    *_, trainer, batch = planning.sketch(config, devices.CPU, 1)
    batch = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), batch)
    gradient = jax.jit(jax.grad(lambda model, batch: trainer.task.loss(model, batch).objective))
    counted = gradient.lower(trainer.blueprint.abstract, batch).cost_analysis()["flops"]
    assert tj.plan(config)["flops_per_step"] == pytest.approx(counted, rel=0.03)


def test_the_llama_7b_step_lowers_for_64_tpus_with_the_splash_kernel():
    config = tj.load_config("llama-7b", {"mesh.fsdp": 32, "mesh.tensor": 2})
    *_, trainer, batch = planning.sketch(config, devices.by_name("v5e"), 64)
    exported = jax.export.export(trainer.step, platforms=["tpu"])(trainer.abstract_state, batch)
    program = exported.mlir_module()
    assert exported.nr_devices == 64
    assert "tpu_custom_call" in program
    assert all(f"splash_mha_{part}" in program for part in ("fwd", "dq", "dkv"))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"mesh.fsdp": 3}, r"does not divide the 8 device.*can be 1, 2, 4, 8"),
        ({"mesh.data": 2, "mesh.fsdp": 2}, r"mesh.data=4 would fit"),
        ({"mesh.tensor": 8}, r"does not divide model.heads=4.*can be 1, 2, 4\."),
        ({"train.batch_size": 12}, r"train.batch_size=12.*train.batch_size=16 would fit"),
    ],
)
def test_a_mesh_that_does_not_divide_says_what_and_what_would_fit(settings, message):
    with pytest.raises(tj.UserError, match=message):
        tj.plan("translation", settings, devices=8)
