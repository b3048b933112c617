"""Adapters beside peft, and DPO beside TRL, on tiny models."""

import json
import os
import subprocess

import numpy as np
import pytest

import transformer_jax as tj
from tests import tiny
from tests.parity.compare import FIXTURES, run

pytestmark = pytest.mark.parity
IDS = 3 + tiny.ids(1, 12)
ROWS = [
    {"prompt": [{"role": "user", "content": prompt}]}
    | {
        key: [{"role": "assistant", "content": x}]
        for key, x in (("chosen", "a cat"), ("rejected", "no"))
    }
    for prompt in ("we go", "the cat sat", "on a mat")
]


@pytest.mark.parametrize(
    ("name", "preset"),
    [("gpt2", "language-model"), ("t5", "translation"), ("llama-3", "preference")],
)
def test_adapters_give_the_same_logits_here_and_in_peft(name, preset, tmp_path):
    is_dpo, data = preset == "preference", tmp_path / "a.jsonl"
    rows = ROWS if is_dpo else [{"prompt": "we go", "answer": "a cat"}]
    data.write_text("".join(json.dumps(row) + "\n" for row in rows))
    settings = {"model.pretrained": FIXTURES / name, "model.lora_rank": 2, "train.steps": 3}
    settings |= {"data.train": data, "data.valid": data, "optimizer.learning_rate": 0.02}
    tuned = tj.train(preset, tmp_path / "run", settings | {"decode.max_new_tokens": 2})
    tj.export(tuned, tmp_path / "ours", adapter=True)

    job = {"base": FIXTURES / name, "ours": tmp_path / "ours", "theirs": tmp_path / "theirs"}
    job |= {"ids": IDS.tolist(), "rows": ROWS if is_dpo else None}
    (tmp_path / "job.json").write_text(json.dumps(job, default=str))
    script = "-m", "tests.parity.tuning_reference", tmp_path / "job.json", tmp_path / "out.npz"
    subprocess.run([os.environ["PEER_PYTHON"], *script], check=True, cwd=tiny.ROOT)
    expected = np.load(tmp_path / "out.npz")

    def logits(path):
        return run(tj.load(path).model, *[IDS] * (2 if preset == "translation" else 1))

    for path, side in ((tuned, "ours"), (tmp_path / "theirs", "theirs")):
        assert np.abs(expected[side] - logits(FIXTURES / name)).max() > 0.01
        np.testing.assert_allclose(logits(path), expected[side], atol=1e-3)
    if is_dpo:
        assert tuned.scores["loss"] == pytest.approx(expected["loss"], abs=1e-4)
