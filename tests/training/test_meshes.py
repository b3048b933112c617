"""Eight simulated devices, and two real hosts, against one device."""

import json
import signal
import socket
import time

import numpy as np
import pytest

import transformer_jax as tj
from tests import tiny
from tests.forking import Fork

MESHES = {
    "data": {},
    "fsdp": {"mesh.fsdp": 8, "compute.scan": True, "compute.remat": True},
    "all three": {"mesh.data": 2, "mesh.fsdp": 2, "mesh.tensor": 2},
    "accumulated": {"mesh.fsdp": 2, "mesh.tensor": 2, "train.accumulate": 4},
}
CHANGES = {"model.dropout": 0, "model.layers": 2, "train.steps": 8, "train.batch_tokens": 500}
ON_EACH_MESH = """
import json, sys
import transformer_jax as tj
preset, out, settings, meshes = json.loads(sys.argv[1])
for name, mesh in meshes.items():
    print(json.dumps(tj.train(preset, f"{out}/{name}", settings | mesh).scores))
"""


def figures(scores):
    return {name: value for name, value in scores.items() if name != "signature"}


def as_array(run):
    return np.array(tiny.losses(run), float)


@pytest.mark.parametrize("preset", ["translation", "language-model"])
def test_every_mesh_gives_one_devices_losses(preset, tmp_path, pairs_file, documents_file):
    data = pairs_file if preset == "translation" else documents_file
    settings = {"data.train": str(data), **tiny.SETTINGS, **CHANGES}
    job = json.dumps([preset, str(tmp_path), settings, MESHES])
    process = Fork("-c", ON_EACH_MESH, job, devices=8)
    one = tj.train(preset, tmp_path / "one", settings)
    for name, line in zip(MESHES, tiny.finish(process)[0].splitlines(), strict=True):
        np.testing.assert_allclose(as_array(tmp_path / name), as_array(one), atol=1e-3)
        assert figures(json.loads(line)) == pytest.approx(figures(one.scores), rel=1e-3)
    assert tj.evaluate(tmp_path / "all three")["loss"] == pytest.approx(
        one.scores["loss"], abs=1e-3
    )


SHARES = """
import jax, numpy as np
import transformer_jax as tj
from transformer_jax.training.checkpoints import restore_state
from transformer_jax.training.run_folder import RunFolder
import sys
config = tj.load_config(sys.argv[1] + "/config.yaml", {"mesh.fsdp": 8})
trainer = tj.prepare(config).trainer(tj.make_mesh(config.mesh))
restored = restore_state(RunFolder(sys.argv[1]), 12, trainer.abstract_state)
for state in trainer.initial_state(), restored:
    arrays = jax.tree.leaves(state)
    print(sum(x.addressable_shards[3].data.nbytes for x in arrays) / sum(x.nbytes for x in arrays))
"""


def test_under_fsdp_a_device_holds_an_eighth_of_a_new_or_restored_state(translation_run):
    shares = tiny.finish(Fork("-c", SHARES, translation_run.path, devices=8))[0].split()
    assert list(map(float, shares)) == pytest.approx([1 / 8] * 2, rel=0.1)


SHARDED_KERNELS = """
import jax, numpy as np
import transformer_jax as tj
from tests import tiny
from transformer_jax.hardware.compute import Compute
ids, segments = tiny.ids(4, 128), np.sort(tiny.ids(4, 128, vocabulary=3))
def gradient(kernel):
    model = tiny.model(layers=1, kv_heads=2, compute=Compute(attention=kernel))
    found = jax.jit(jax.grad(lambda m: (m(ids, segments) ** 2).mean()))(model)
    return np.concatenate([np.ravel(x) for x in jax.tree.leaves(jax.device_get(found))])
expected = gradient("dense")
with jax.set_mesh(tj.make_mesh(tj.MeshConfig(fsdp=2, tensor=2))):
    print(*(np.abs(gradient(kernel) - expected).max() for kernel in ("splash", "blockwise")))
"""


def test_kernels_on_a_mesh_give_one_devices_gradients():
    errors = tiny.finish(Fork("-c", SHARDED_KERNELS, devices=8))[0].split()
    assert list(map(float, errors)) == pytest.approx([0, 0], abs=1e-4)


def two_hosts(*command):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        cluster = {"JAX_COORDINATOR_ADDRESS": f"127.0.0.1:{free.getsockname()[1]}"}
    return [
        tiny.start(
            *("-m", "transformer_jax", *command, "--distributed"),
            devices=2,
            env=tiny.DEFAULT_COMPILATION_CACHE
            | cluster
            | {"JAX_NUM_PROCESSES": "2", "JAX_PROCESS_ID": str(index)},
        )
        for index in range(2)
    ]


def test_two_hosts_train_as_one_stop_together_and_resume_on_one_device(tmp_path, pairs_file):
    changes = {"optimizer.schedule": "constant", "optimizer.learning_rate": 1e-3}
    changes |= {"train.patience": 0, "train.eval_every": 10}
    out, mesh = tmp_path / "two", {"mesh.fsdp": 2, "train.steps": 10_000}
    hosts = two_hosts(*tiny.arguments("translation", out, pairs_file, changes | mesh))
    try:
        while not (out / "checkpoints" / "10").exists():
            assert hosts[1].poll() is None, hosts[1].stderr.read()
            time.sleep(0.05)
        hosts[1].send_signal(signal.SIGTERM)
        logs = [tiny.finish(host, 128 + signal.SIGTERM)[1] for host in hosts]
    finally:
        for host in hosts:
            host.kill()
    stopped = tiny.latest_step(out)
    assert all(f"Saved step {stopped} and stopped" in log for log in logs)
    assert ["validation loss" in log for log in logs] == [True, False]

    changes["train.steps"] = stopped + 4
    resumed = tiny.train("translation", out, pairs_file, changes)
    one = tiny.train("translation", tmp_path / "one", pairs_file, changes)
    np.testing.assert_allclose(as_array(resumed), as_array(one), atol=1e-3)


def test_two_hosts_evaluate_each_example_once(translation_run):
    outputs = [
        tiny.finish(host)[0] for host in two_hosts("evaluate", translation_run.path, "--json")
    ]
    found = [[line for line in out.splitlines() if line.startswith("{")] for out in outputs]
    assert figures(json.loads(found[0][0])) == pytest.approx(
        figures(tj.evaluate(translation_run)), rel=1e-4
    )
    assert not found[1]
