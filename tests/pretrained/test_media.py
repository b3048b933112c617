"""Tiny random checkpoints for pictures and speech, against the outputs that transformers gave."""

import functools
import json

import jax
import numpy as np
import pytest

import transformer_jax as tj
from tests.parity import compare
from tests.parity.compare import MEDIA
from tests.pretrained.test_families import tensors
from transformer_jax.data.formats import sound
from transformer_jax.models.detr import Detections
from transformer_jax.tasks.vision.matching import matching_loss

load = functools.cache(lambda name: tj.load(MEDIA / name))


def stored(name):
    return dict(np.load(MEDIA / name / "expected.npz"))


@pytest.mark.parametrize("name", ["vit", "swin", "detr", "whisper"])
def test_outputs_and_exported_tensors_are_transformers(name, tmp_path):
    loaded = load(name)
    compare.assert_same_media(loaded, stored(name))
    loaded.export(tmp_path)
    written, theirs = tensors(tmp_path), tensors(MEDIA / name)
    assert written.keys() == {key for key in theirs if not key.endswith(("index", "tracked"))}
    assert all(np.array_equal(written[key], theirs[key]) for key in written)
    again = tj.load(tmp_path)
    assert (again.config, again.task.facts) == (loaded.config, loaded.task.facts)


@pytest.mark.parametrize("name", ["vit", "swin"])
def test_a_file_gets_transformers_class_and_score(name):
    found, powers = (
        load(name)(MEDIA / name / "input.png"),
        np.exp(stored(name)["logits"][0]),
    )
    assert found["label"] == ["red", "green", "blue"][powers.argmax()]
    assert found["score"] == pytest.approx(powers.max() / powers.sum(), abs=5e-3)


def test_detrs_boxes_from_a_padded_file_and_its_loss_are_transformers():
    expected = stored("detr")
    found = load("detr")(MEDIA / "detr/input.png", threshold=0)
    centres, sizes = np.split(expected["pred_boxes"][0], 2, axis=1)
    corners = np.hstack([centres - sizes / 2, centres + sizes / 2]) * [13, 9, 13, 9]
    np.testing.assert_allclose(
        np.sort([x["box"] for x in found], axis=0), np.sort(corners, axis=0), atol=0.02
    )
    given = json.loads((MEDIA / "detr/job.json").read_text())["labels"]
    padded = (
        np.array([*given["class_labels"], 0]),
        np.array([*given["boxes"], [0] * 4]),
        np.arange(3) < 2,
    )
    loss = jax.jit(matching_loss)(
        Detections(expected["logits"][0], expected["pred_boxes"][0]), *padded
    )
    assert loss == pytest.approx(expected["loss"], abs=1e-4)


def test_whispers_spectrogram_and_tokens_are_transformers():
    expected, path, transcribe = (
        stored("whisper"),
        MEDIA / "whisper/input.flac",
        load("whisper"),
    )
    np.testing.assert_allclose(
        sound.log_mel(sound.open_sound(path), 100, 20), expected["sound"][0], atol=1e-4
    )
    assert (
        transcribe(path, max_new_tokens=10)
        == transcribe.tokenizer.decode(expected["tokens"]).strip()
        != ""
    )
