"""Modules from outside the package as parts of the block."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import transformer_jax as tj
from tests import tiny
from tests.models.test_text_models import logits_in_chunks, run
from transformer_jax import sharding
from transformer_jax.hardware.compute import Compute
from transformer_jax.layers import auxiliary
from transformer_jax.layers.linear import Linear
from transformer_jax.layers.parameters import Role
from transformer_jax.models import own_parts
from transformer_jax.models.blueprint import Blueprint
from transformer_jax.utils.flax import nnx


class Bottleneck(nnx.Module):
    def __init__(self, config, *, compute, rngs):
        self.up = nnx.Linear(config.width, 4, rngs=rngs)
        self.down = Linear(4, config.width, axes=("hidden", "embed"), compute=compute, rngs=rngs)

    def __call__(self, x):
        return self.down(jnp.sin(self.up(x)))


class Average(nnx.Module):
    def __init__(self, config, *, compute, rngs):
        self.scale = nnx.Param(jnp.ones(config.width))

    def __call__(self, x, mask):
        allowed = mask.dense(x.shape[1], x.shape[1])
        return self.scale[...] * (allowed @ x) / jnp.maximum(allowed.sum(-1, keepdims=True), 1)


class RunningAverage(Average):
    def initial_state(self, rows):
        return jnp.zeros((rows, len(self.scale[...]))), jnp.zeros((rows, 1))

    def step(self, x, state):
        total, count = state[0] + x, state[1] + 1
        return self.scale[...] * total / count, (total, count)


PARTS = {"feed_forward_layer": "Bottleneck", "norm": "RMSNorm", "attention": "Average,full"}


@pytest.fixture(autouse=True)
def _registered(monkeypatch):
    for registry in ("FEED_FORWARDS", "NORMS", "MIXERS"):
        monkeypatch.setattr(own_parts, registry, {})
    own_parts.register_feed_forward(Bottleneck)
    own_parts.register_norm(nnx.RMSNorm)
    own_parts.register_mixer(Average)
    own_parts.register_mixer(RunningAverage)


def test_a_block_computes_with_the_registered_parts():
    block = tiny.model(**PARTS).decoder.blocks[0]
    x = tiny.normal(1, 4, 16)
    means = np.cumsum(block.mixer_norm(x), axis=1) / np.arange(1, 5)[:, None]
    mixed = x + block.mixer.module.scale[...] * means
    expected = mixed + Bottleneck.__call__(block.feed_forward, block.feed_forward_norm(mixed))
    assert isinstance(block.mixer_norm, nnx.RMSNorm)
    np.testing.assert_allclose(block(x, mask=tj.causal_mask()), expected, atol=1e-5)


@pytest.mark.parametrize("mixer", ["Average", "RunningAverage"])
def test_decoding_with_a_registered_mixer_equals_the_full_pass(mixer):
    model, ids = tiny.model(attention=f"{mixer},full"), tiny.ids(2, 8)
    np.testing.assert_allclose(logits_in_chunks(model, ids, [4]), run(model, ids), atol=1e-4)


def test_plain_flax_parts_run_in_a_scan_with_an_accelerators_types():
    narrow, ids = Compute(jnp.bfloat16, scan=True, remat=True, arithmetic="gpu"), tiny.ids(2, 5)
    found, expected = (run(tiny.model(compute=c, **PARTS), ids) for c in (narrow, Compute()))
    assert np.linalg.norm(found - expected) < 0.03 * np.linalg.norm(expected)


def test_a_mesh_splits_the_matrices_of_a_registered_part():
    config = tj.ModelConfig(width=16, **PARTS)
    blueprint = Blueprint(lambda rngs: tj.LanguageModel(config, 11, rngs=rngs))
    shapes = blueprint.sharded_shapes(sharding.abstract_mesh(tj.MeshConfig(fsdp=4, tensor=2), 8))
    up, down = (shapes[f"decoder.blocks.0.feed_forward.{name}.kernel"] for name in ("up", "down"))
    assert [x.sharding.shard_shape(x.shape) for x in (up, down)] == [(4, 4), (4, 2)]


def test_a_run_with_registered_parts_resumes_and_loads_only_where_they_are(
    documents_file, tmp_path
):
    changes = {f"model.{name}": value for name, value in PARTS.items()}
    changes |= {"model.layers": 2, "optimizer.schedule": "constant", "optimizer.warmup": 1}
    whole = tiny.train("language-model", tmp_path / "whole", documents_file, changes)
    for steps in (6, 12):
        resumed = tiny.train(
            "language-model", tmp_path / "resumed", documents_file, changes | {"train.steps": steps}
        )
    assert tiny.state_bits(resumed) == tiny.state_bits(whole)

    loaded = tj.load(resumed)
    ids = np.array([loaded.tokenizer.encode("A dog")])
    tokens, _ = tj.generate(loaded.model, ids, max_new_tokens=3)
    logits = jax.device_get(run(loaded.model, np.hstack([ids, tokens[:, :2]])))
    assert tokens[0, :3].tolist() == logits[0, -3:].argmax(-1).tolist()
    with pytest.raises(tj.UserError, match=r"model\.feed_forward_layer=Bottleneck"):
        loaded.export(tmp_path / "out")
    own_parts.FEED_FORWARDS.clear()
    with pytest.raises(tj.UserError, match=r"feed_forward_layer=Bottleneck.*register_feed_forward"):
        tj.load(resumed)


def test_a_part_with_other_state_than_weights_is_refused():
    @own_parts.register_norm
    class Counting(nnx.Module):
        def __init__(self, width, epsilon, rngs):
            self.calls = nnx.Variable(0)

    with pytest.raises(tj.UserError, match="Counting keeps state in calls"):
        tiny.model(norm="Counting")


def test_a_part_cannot_take_a_built_in_name():
    with pytest.raises(tj.UserError, match="named window already"):
        own_parts.register_mixer(type("window", (Average,), {}))


class Penalised(nnx.Module):
    def __init__(self, config, *, compute, rngs):
        self.gate = Linear(config.width, config.width, role=Role.MATRIX, rngs=rngs)

    def __call__(self, x):
        return self.gate(x), {"calls": jnp.float32(1)}


def test_swin_collects_the_losses_of_a_registered_part():
    own_parts.register_feed_forward(Penalised)
    shape = {"image_size": 16, "patch_size": 4, "stages": (2, 1), "window": 2}
    config = tj.ModelConfig(width=8, heads=2, feed_forward_layer="Penalised", **shape)
    with auxiliary.collect() as losses:
        tj.Swin(config, 3, rngs=tj.Rngs(0))(tiny.normal(1, 16, 16, 3))
    assert losses == {"calls": 3}


def test_lora_updates_only_the_matrices_whose_role_is_a_block_s():
    own_parts.register_feed_forward(Penalised)
    config = tj.ModelConfig(layers=1, width=8, heads=2, feed_forward_layer="Penalised", lora_rank=2)
    names = Blueprint(lambda rngs: tj.LanguageModel(config, 11, rngs=rngs)).shapes
    assert {name.split(".")[3] for name in names if "lora" in name} == {"mixer"}
