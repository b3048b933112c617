"""`mesh.expert` and `mesh.context` on eight simulated devices, and the balancing loss."""

import json

import jax
import numpy as np
import pytest

import transformer_jax as tj
from tests import tiny
from tests.forking import Fork
from transformer_jax.hardware import devices
from transformer_jax.runs import planning
from transformer_jax.training import balancing

MIXTURE = {"model.experts": 8, "model.feed_forward": 8, "model.balancing": 0.1}
SETTINGS = tiny.SETTINGS | MIXTURE | {"model.heads": 4, "model.kv_heads": 2, "model.dropout": 0}
SETTINGS |= {"train.steps": 4, "train.eval_every": 2, "train.batch_tokens": 500}
ON_A_MESH = """
import json, sys
import transformer_jax as tj
out, settings = json.loads(sys.argv[1])
mesh = {"mesh.expert": 2, "mesh.context": 2, "mesh.tensor": 2, "train.accumulate": 2}
print(tj.train("language-model", out, settings | mesh).scores["loss"])
"""


def logged(run):
    names = ["loss", "balancing_loss", *(f"expert_load/{n}" for n in range(8)), "valid_loss"]
    return np.array([[row[name] for name in names] for row in tiny.rows(run)])


@pytest.mark.meshes
def test_a_mesh_gives_one_devices_losses_and_loads_and_restores_on_one(tmp_path, documents_file):
    settings = {"data.train": str(documents_file), **SETTINGS}
    process = Fork("-c", ON_A_MESH, json.dumps([str(tmp_path / "mesh"), settings]), devices=8)
    one = tj.train("language-model", tmp_path / "one", settings)
    output, log = tiny.finish(process)
    np.testing.assert_allclose(logged(tmp_path / "mesh"), logged(one), atol=1e-3)
    scores = [float(output), tj.evaluate(tmp_path / "mesh")["loss"]]
    assert scores == pytest.approx([one.scores["loss"]] * 2, abs=1e-3)
    assert "rematerialization" not in log  # XLA's warning that it copies an array to all devices


def test_loads_are_shares_and_the_balancing_loss_is_a_mean_whatever_the_task_counts(pairs_file):
    """A translator's loss counts the target's tokens, and its encoder routes the source's too."""
    settings = {"data.train": pairs_file, **tiny.SETTINGS, **MIXTURE, "train.label_smoothing": 0}
    experiment = tj.prepare("translation", settings)
    loss = jax.jit(experiment.loss)(experiment.model(), next(experiment.batches()))
    means = {name: float(x / loss.weight) for name, x in loss.metrics.items()}
    imbalance = means.pop("balancing_loss")
    assert len(means) == 8 and sum(means.values()) == pytest.approx(1)
    assert imbalance == pytest.approx(1, abs=0.1)  # A new router finds all experts about as likely.
    assert (loss.objective - loss.total) / loss.weight == pytest.approx(0.1 * imbalance, rel=1e-3)


def test_counting_a_batchs_routed_tokens_computes_nothing_of_the_model():
    config = tj.load_config("language-model", SETTINGS | {"model.layers": 2, "compute.scan": True})
    *_, trainer, batch = planning.sketch(config, devices.CPU, 1)
    count = jax.jit(lambda model, batch: balancing.counts(trainer.task, model, batch, None))
    batch = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), batch)
    assert "dot_general" not in count.lower(trainer.blueprint.abstract, batch).as_text()


SPLIT_KERNELS = """
import jax, numpy as np
import transformer_jax as tj
from tests import tiny
from transformer_jax.hardware.compute import Compute
from transformer_jax.tasks.loss import token_loss
ids, segments = tiny.ids(4, 128), np.sort(tiny.ids(4, 128, vocabulary=4))
def loss(model):
    output = model.output_layer(model.hidden(ids, segments))
    return token_loss(output, ids[::-1], np.float32(segments > 0), max_logits=300).objective
def gradient(**how):
    shape = {"attention": "window", "window": 50, "kv_heads": 2, "head_size": 8}
    model = tiny.model(layers=1, compute=Compute(**how), **shape)
    found = jax.jit(jax.grad(loss))(model)
    return np.concatenate([np.ravel(x) for x in jax.tree.leaves(jax.device_get(found))])
expected = gradient()
with jax.set_mesh(tj.make_mesh(tj.MeshConfig(context=4))):
    cudnn = gradient(attention="cudnn", dtype=jax.numpy.bfloat16, arithmetic="gpu")
    for found in gradient(attention="splash"), cudnn:
        print(np.linalg.norm(found - expected) / np.linalg.norm(expected))
"""


@pytest.mark.meshes
def test_fused_kernels_and_a_sliced_loss_on_a_split_length_give_one_devices_gradients():
    splash, cudnn = map(float, tiny.finish(Fork("-c", SPLIT_KERNELS, devices=8))[0].split())
    assert splash < 1e-4 and cudnn < 0.05  # The second rounds to bfloat16.


@pytest.mark.parametrize(
    ("preset", "settings", "message"),
    [
        (
            "shakespeare",
            {"model.heads": 4, "mesh.context": 8},
            "mesh.context=8 does not divide model.heads=4",
        ),
        (
            "shakespeare",
            {"model.heads": 4, "mesh.context": 4, "model.context": 30},
            "model.context=30",
        ),
        ("language-model", {"mesh.expert": 2}, "no experts to split"),
        ("language-model", {"mesh.expert": 4, "model.experts": 6}, "divide model.experts=6"),
        ("rnn-plain", {"mesh.context": 2}, "cannot split model.recurrent"),
        ("swin", {"mesh.context": 2}, "only rows of tokens"),
    ],
)
def test_what_cannot_be_split_is_refused_by_name(preset, settings, message):
    with pytest.raises(tj.UserError, match=message):
        tj.load_config(preset, settings).check_mesh(8, training=True)


def test_a_plan_splits_the_experts_and_the_activations_of_a_long_row():
    def plan(**mesh):
        settings = {"model.experts": 8, "model.layers": 1, "model.context": 8192, "mesh": mesh}
        settings |= {"train.batch_size": 4, "train.accumulate": 1, "compute.remat": False}
        return tj.plan("llama-1b", settings, device="v5e", devices=2 * mesh.get("context", 1))

    whole, split = plan(expert=2), plan(expert=2, context=4)
    experts = split["sharding"]["decoder.blocks.*.feed_forward.experts.up.kernel"]
    assert experts["shard"] == [4, 5632, 2048 // 4]
    assert split["bytes_per_device"]["activations"] < 0.6 * whole["bytes_per_device"]["activations"]
    assert "expert 2, context 4" in planning.describe(split)
