"""Holds a loaded model against transformers' outputs, fresh or stored."""

import json
import os
import subprocess
import tempfile
from pathlib import Path

import jax
import numpy as np

import transformer_jax as tj

FIXTURES = Path(__file__).parent.parent / "pretrained" / "fixtures"
MEDIA = FIXTURES.with_name("media")
NAMES = {"num_beams": "beams", "eos_token_id": "end_tokens"}
run = jax.jit(lambda model, *inputs: model(*inputs))


def reference(function, **job):
    with tempfile.TemporaryDirectory() as folder:
        given, out = Path(folder, "job"), Path(folder, "out")
        given.write_text(json.dumps(job, default=str))
        script = Path(__file__).with_name("reference.py")
        subprocess.run([os.environ["PEER_PYTHON"], script, function, given, out], check=True)
        return dict(np.load(out)) if function.endswith("outputs") else json.loads(out.read_text())


def stored(name):
    job = json.loads((FIXTURES / name / "job.json").read_text())
    return job, dict(np.load(FIXTURES / name / "expected.npz"))


def assert_same_logits(loaded, job, expected):
    """And the same ids. Returns the largest difference."""
    ids, real, model = expected["input_ids"], expected["attention_mask"], loaded.model
    types, tokenizer = expected.get("token_type_ids", 0 * ids), loaded.task.for_export()[1]
    for row, texts in enumerate(
        zip(job["texts"], *filter(None, [job.get("seconds")]), strict=False)
    ):
        own_ids, own_types = tokenizer.frame(*tokenizer.encode_batch(texts))
        assert own_ids == ids[row][real[row] == 1].tolist()
        assert model.config.token_types < 2 or own_types == types[row][real[row] == 1].tolist()
    if isinstance(model, tj.EncoderDecoder):
        logits = run(model, ids, ids, real)
    else:
        logits = run(model, ids, real, *([types] if isinstance(model, tj.TextEncoder) else []))
    difference = np.abs(logits - expected["logits"])
    largest = (difference[real == 1] if difference.ndim == 3 else difference).max()
    assert largest < 1e-3
    return largest


def assert_same_media(loaded, expected):
    """On transformers' own pixels or spectrogram. Returns the largest difference."""
    found = run(loaded.model, *(expected[n] for n in ("pixels", "sound", "ids") if n in expected))
    theirs = [expected[name] for name in ("logits", "pred_boxes") if name in expected]
    largest = max(np.abs(a - b).max() for a, b in zip(jax.tree.leaves(found), theirs, strict=True))
    assert largest < 1e-3
    return largest


def assert_same_tokens(loaded, job, expected, only=None):
    ids, real = expected["input_ids"], expected["attention_mask"]
    for number, theirs in enumerate(job.get("searches", [])):
        if only not in (None, number):
            continue
        options = {NAMES.get(key, key): value for key, value in theirs.items()}
        decode = loaded.task.decode_settings(loaded.config.decode.updated(**options))
        found = tj.generate(loaded.model, ids, real, start=loaded.tokenizer.start, **dict(decode))
        for row, (tokens, length) in enumerate(zip(*jax.device_get(found), strict=True)):
            wanted = expected[f"search{number}.{row}"].tolist()
            ends = [i + 1 for i, token in enumerate(wanted) if token in decode.end_tokens]
            assert tokens[:length].tolist() == wanted[: min(ends, default=None)], (theirs, row)
