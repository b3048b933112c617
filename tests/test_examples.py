import numpy as np
import pytest

import transformer_jax as tj
from tests import tiny
from tests.forking import Fork
from transformer_jax.demo.grammar import sentence_pairs

CHANGES = {"model.dropout": 0, "train.steps": 6, "train.log_every": 1, "train.average": 0}


@pytest.mark.parametrize(
    ("script", "mesh"), [("pmap_loop", {}), ("mesh_loop", {"mesh.fsdp": 2, "mesh.tensor": 2})]
)
def test_an_own_loop_on_eight_devices_gives_the_trainers_losses(script, mesh, tmp_path, pairs_file):
    settings = tiny.arguments("translation", "", pairs_file, CHANGES | mesh)[4:]
    process = Fork(f"examples/{script}.py", "translation", tmp_path / "own", *settings, devices=8)
    run = tiny.train("translation", tmp_path / "run", pairs_file, CHANGES)
    found = np.loadtxt(tiny.finish(process)[0].splitlines())
    np.testing.assert_allclose(found, [(r["step"], r["loss"]) for r in run.metrics], atol=1e-3)
    assert tj.evaluate(tmp_path / "own")["loss"] == pytest.approx(run.scores["loss"], abs=1e-3)


def test_a_task_and_an_attention_from_outside_learn(tmp_path):
    rows = [(a, " ".join(x for x in ("cat", "dog", ".") if x in a)) for a, _ in sentence_pairs(300)]
    (tmp_path / "a.tsv").write_text("".join(f"{text}\t{topics}\n" for text, topics in rows))
    own = {"task": "topics", "model.attention": "sigmoid", "optimizer.learning_rate": 0.02}
    own |= {"train.steps": 400, "train.eval_every": 400, "data.holdout": 0.2}
    arguments = tiny.arguments("classification", tmp_path / "run", tmp_path / "a.tsv", own)
    out, _ = tiny.finish(Fork("examples/own_task.py", *arguments))
    assert len({topics for _, topics in rows}) > 2
    assert float(dict(map(str.split, out.splitlines()))["accuracy"]) > 0.95
