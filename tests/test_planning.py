import re

import jax
import pytest

import transformer_jax as tj
from transformer_jax.config import presets
from transformer_jax.hardware import devices
from transformer_jax.runs import planning
from transformer_jax.runs.planning import roofline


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
    for device, kernel in (("h100-pcie", "cudnn_packed"), ("l4", "cudnn"), ("v5p", "splash")):
        plan = tj.plan(preset, {"model.layers": 1}, device=device)
        too_wide = (preset, device) == ("llama-7b", "l4")  # Heads of 128 leave no room for ids.
        assert plan["attention_kernel"] == ("blockwise" if too_wide else kernel)


@pytest.mark.parametrize("preset", presets.summaries())
def test_every_preset_can_be_planned(preset):
    shallow = {} if preset == "swin" else {"model.layers": 1}
    plan = tj.plan(preset, shallow | {"model.pretrained": None})
    assert 0 < plan["parameters"] < plan["flops_per_step"]


def test_a_plan_shares_the_state_among_the_devices():
    plan = tj.plan("llama-7b", {"mesh.fsdp": 16, "mesh.tensor": 4}, devices=64)
    assert plan["bytes_per_device"]["optimizer"] == pytest.approx(8 * plan["parameters"] / 64, 0.01)
    assert plan["sharding"]["decoder.blocks.*.mixer.query.kernel"]["shard"] == [1024, 256]
    assert "fsdp, tensor" in planning.describe(plan)


@pytest.mark.parametrize("preset", ["translation", "language-model"])
def test_flops_agree_with_the_compilers_count(preset):
    settings = {
        "model.size": None,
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
    exported = jax.export.export(trainer.train_step, platforms=["tpu"])(
        trainer.abstract_state, batch
    )
    program = exported.mlir_module()
    assert exported.nr_devices == 64
    assert "tpu_custom_call" in program
    assert all(f"splash_mha_{part}" in program for part in ("fwd", "dq", "dkv"))


def test_a_split_length_lowers_for_tpus_with_the_splash_kernel():
    settings = {"model.context": 4096, "mesh.context": 8, "train.batch_size": 1}
    config = tj.load_config("llama-1b", settings | {"model.layers": 1})
    *_, trainer, batch = planning.sketch(config, devices.by_name("v5p"), 8)
    lower = jax.export.export(trainer.train_step, platforms=["tpu"])
    program = lower(trainer.abstract_state, batch).mlir_module()
    assert "splash_mha_fwd" in program
    assert "tensor<1x4x4096x64xbf16>" in program  # An eighth of the heads, over the whole row.


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"mesh.fsdp": 3}, r"does not divide the 8 device.*can be 1, 2, 4, 8"),
        ({"mesh.data": 2, "mesh.fsdp": 2}, r"mesh.data=4 would fit"),
        (
            {"mesh.tensor": 8, "model.heads": 4, "model.size": None, "model.width": 16},
            r"does not divide model.heads=4.*can be 1, 2, 4\.",
        ),
        ({"train.batch_size": 12}, r"train.batch_size=12.*train.batch_size=16 would fit"),
    ],
)
def test_a_mesh_that_does_not_divide_says_what_and_what_would_fit(settings, message):
    with pytest.raises(tj.UserError, match=message):
        tj.plan("translation", settings, devices=8)


@pytest.mark.parametrize(
    ("preset", "device", "count"),
    [
        ("gpt2-124m", "t4", 1),
        ("transformer-big", "t4", 1),
        ("llama-1b", "h100-pcie", 1),
        ("llama-1b", "v5e", 8),
        ("llama-7b", "v5e", 256),
    ],
)
def test_a_preset_fits_a_device_unchanged(preset, device, count):
    plan = tj.plan(preset, device=device, devices=count)
    assert plan["fits"]
    assert plan["bytes_per_device"]["total"] < devices.by_name(device).memory_gb * 1e9
    assert plan["hours"] == pytest.approx(plan["tokens"] / plan["tokens_per_second"] / 3600)
    assert "formulas" in planning.describe(plan)


def test_nothing_is_split_or_recomputed_where_the_whole_batch_fits():
    plan = tj.plan("gpt2-124m", {"train.batch_size": 64}, device="a100-80gb", devices=2)
    assert (plan["accumulate"], plan["remat"], plan["mesh"]["fsdp"]) == (1, False, 1)


def test_a_row_too_long_to_keep_is_recomputed():
    plan = tj.plan("llama-1b", {"model.context": 65_536}, device="a100-80gb")
    assert plan["fits"]
    assert plan["remat"]


@pytest.mark.parametrize(
    ("preset", "settings", "where"),
    [("gpt2-124m", {"train.accumulate": 1}, "fit with"), ("llama-1b", {}, "fit on 2 devices")],
)
def test_a_config_that_does_not_fit_gets_settings_that_do(preset, settings, where):
    plan = tj.plan(preset, settings, device="t4")
    assert not plan["fits"]
    assert where in plan["advice"]
    advised = dict(re.findall(r"(\w+\.\w+)=(\w+)", plan["advice"]))
    assert tj.plan(preset, advised, device="t4", devices=1 + ("2 dev" in where))["fits"]


def test_an_unknown_device_is_named_with_a_suggestion():
    with pytest.raises(tj.UserError, match="h100"):
        tj.plan("translation", device="h10")


def test_the_roofline_counts_products_loops_and_slices():
    hlo = """
%slice (a: f32[8,100]) -> f32[1,100] {
  %a = f32[8,100]{1,0} parameter(0)
  ROOT %s = f32[1,100]{1,0} slice(%a), slice={[0:1], [0:100]}
}
%body (x: f32[8,100]) -> f32[1,100] {
  %x = f32[8,100]{1,0} parameter(0)
  ROOT %f = f32[1,100]{1,0} fusion(%x), kind=kLoop, calls=%slice
}
ENTRY %main (l: bf16[4,16], r: bf16[16,2]) -> bf16[4,2] {
  %l = bf16[4,16]{1,0} parameter(0)
  %r = bf16[16,2]{1,0} parameter(1)
  %w = f32[8,100]{1,0} while(%l), body=%body, backend_config={"known_trip_count":{"n":"3"}}
  ROOT %p = bf16[4,2]{1,0} custom-call(%l, %r), "__cublas", "lhs_contracting_dimensions":["1"]
}"""
    assert roofline.kernels(hlo) == [
        ("other", 3, 3 * 2 * 400, 0),
        ("products", 1, 2 * (64 + 32 + 8), 2 * 4 * 16 * 2),
    ]
