"""The plain endpoint, for any task."""

import io
import threading

import numpy as np
import pytest
import soundfile
from PIL import Image

import transformer_jax as tj
from tests.parity.compare import FIXTURES, MEDIA
from transformer_jax.errors import UserError
from transformer_jax.serving import uploads
from transformer_jax.serving.batcher import Batcher
from transformer_jax.serving.limits import Limits
from transformer_jax.tasks.base import find_task


def test_a_translator_answers_on_both_endpoints(serving):
    t5, texts = tj.load(FIXTURES / "t5"), ["we go", ""]
    expected = t5(texts, max_new_tokens=4)
    with serving(t5) as server:
        _, reply = server.call("/predict", {"inputs": texts, "max_new_tokens": 4})
        assert [result["text"] for result in reply["results"]] == expected
        chunks = server.client.completions.create(
            model="t5", prompt=texts[0], max_tokens=4, stream=True
        )
        assert "".join(chunk.choices[0].text for chunk in chunks) == expected[0]
        assert server.call("/v1/chat/completions", {})[0] == 404


def test_a_classifier_takes_a_path_as_text(serving, tmp_path, monkeypatch):
    classifier = tj.load(FIXTURES / "distilbert-classes")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "lines.txt").write_text("we go\nthey go\n")
    with serving(classifier) as server:
        _, reply = server.call("/predict", {"inputs": "lines.txt"})
    assert reply["results"] == classifier.predict(["lines.txt"])


def test_a_picture_is_uploaded_and_never_named(serving, tmp_path):
    vit, path = tj.load(MEDIA / "vit"), tmp_path / "picture.png"
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (20, 20, 3), np.uint8)).save(path)
    (expected,) = vit.predict(path)
    del expected["file"]
    with serving(vit, Limits(pixels=400)) as server:
        assert server.call("/predict", path.read_bytes()) == (200, {"results": [expected]})
        for body in ({"inputs": [str(path)]}, str(path).encode(), b""):
            assert server.call("/predict", body)[0] == 400
        status, reply = server.call("/predict", path.read_bytes()[:200])
        assert status == 400 and reply["error"]["message"].startswith("The upload is no readable")
        assert server.call(f"/predict?file={path}", path.read_bytes())[0] == 400
        Image.new("L", (21, 20)).save(path)
        assert server.call("/predict", path.read_bytes())[0] == 413


def test_a_small_file_of_a_long_recording_is_refused():
    soundfile.write(file := io.BytesIO(), np.zeros(601), 1, format="WAV")
    saving = uploads.saved(file.getvalue(), find_task("speech-recognition"), Limits())
    with pytest.raises(UserError, match="600 seconds"), saving:
        pass


def test_waiting_calls_make_one_batch_and_a_bad_one_fails_alone():
    batches, started, go_on = [], threading.Event(), threading.Event()

    def predict(inputs, options):
        batches.append(inputs)
        started.set()
        go_on.wait(60)
        return [{"inverse": options.get("scale", 1) / x} for x in inputs]

    batcher = Batcher(predict, size=8)
    batcher.submit([1], {})
    started.wait(60)
    good, left, bad = (batcher.submit(inputs, {}) for inputs in ([2, 4], [5], [0]))
    scaled = batcher.submit([2], {"scale": 4})
    left.cancel()
    go_on.set()
    assert good.result(60) == [{"inverse": 0.5}, {"inverse": 0.25}]
    assert isinstance(bad.exception(60), ZeroDivisionError)
    assert scaled.result(60) == [{"inverse": 2}]
    assert batches[1] == [2, 4, 0]
    batcher.close()
