"""Pictures, speech and proteins beside transformers itself."""

import numpy as np
import pytest
import soundfile

import transformer_jax as tj
from tests.parity import compare
from tests.parity.compare import reference
from tests.parity.test_parity import assert_same
from transformer_jax.tasks.speech.speech_recognition import error_rates

pytestmark = pytest.mark.parity

CLASSIFIERS = ["google/vit-base-patch16-224", "microsoft/swin-tiny-patch4-window7-224"]
DETR, WHISPER, ESM = "facebook/detr-resnet-50", "openai/whisper-tiny", "facebook/esm2_t6_8M_UR50D"


@pytest.mark.parametrize("name", [*CLASSIFIERS, DETR, WHISPER])
def test_a_model_and_its_export_give_transformers_logits(name, real_data, tmp_path):
    own = (
        "librispeech_clips/1089-134691-0000.flac"
        if name == WHISPER
        else "coco_sample/000000039769.png"
    )
    loaded = tj.load(name)
    loaded.export(tmp_path)
    for place in (name, tmp_path):
        expected = reference("media_outputs", place=place, file=real_data / own)
        print(f"\n{place}: within {compare.assert_same_media(loaded, expected):.1e}")


@pytest.mark.parametrize("name", CLASSIFIERS)
def test_top_classes_from_files_are_transformers(name, real_data):
    found = tj.load(name)(real_data / "imagenet_sample/images")
    theirs = reference("top_classes", place=name, files=[result["file"] for result in found])
    same = sum(result["label"] == label for result, label in zip(found, theirs, strict=True))
    print(f"\n{name}: {same} of {len(found)}")
    assert same >= 99


def test_detrs_objects_and_loss_are_transformers(real_data):
    folder = real_data / "coco_sample"
    detect = tj.load(DETR, {"data.test": folder / "instances.json", "train.batch_size": 1})
    found, scores = detect.predict(folder), detect.evaluate()
    job = {"files": [result["file"] for result in found], "annotations": folder / "instances.json"}
    theirs, misses = reference("detections", place=DETR, **job), []
    for result, objects in zip(found, theirs["objects"], strict=True):
        assert sorted(one["label"] for one in result["objects"]) == sorted(
            one[1] for one in objects
        )
        for _, label, box in objects:
            alike = [one["box"] for one in result["objects"] if one["label"] == label]
            misses.append(np.abs(np.subtract(alike, box)).max(axis=1).min())
    print(f"\n{len(misses)} boxes within {max(misses):.2f}; {scores} against {theirs['loss']}")
    assert max(misses) <= 1
    assert scores["loss"] == pytest.approx(theirs["loss"], abs=5e-3)


def test_transcripts_are_transformers_and_as_good_from_one_long_file(real_data, tmp_path):
    folder, transcribe = real_data / "librispeech_clips", tj.load(WHISPER)
    files = sorted(folder.glob("*.flac"))
    found = transcribe(files)
    assert found == reference("transcripts", place=WHISPER, files=files)
    soundfile.write(
        tmp_path / "long.wav", np.concatenate([soundfile.read(f)[0] for f in files]), 16_000
    )
    texts = [
        line.partition(" ")[2] for line in (folder / "transcripts.txt").read_text().splitlines()
    ]
    (long,) = transcribe.predict(tmp_path / "long.wav")
    rates = error_rates(texts, found), error_rates([" ".join(texts)], [long["text"]])
    print(f"\n{rates}")
    assert (long["language"], rates[1]["wer"]) == ("en", pytest.approx(rates[0]["wer"], abs=0.03))


def test_esms_logits_gaps_and_contacts_are_transformers(real_data, tmp_path):
    lines = (real_data / "protein_ss/flip/sequences.fasta").read_text().splitlines()
    proteins, loaded = lines[1:6:2], tj.load(ESM)
    loaded.export(tmp_path)
    for place in (ESM, tmp_path):
        assert_same(loaded, place, {"texts": proteins})
    gap = f"{proteins[0][:40]}[MASK]{proteins[0][41:]}"
    candidates = {c["token"]: c["score"] for c in loaded.predict(gap)[0]["candidates"][0]}
    assert candidates == pytest.approx(
        dict(reference("filled", place=ESM, texts=[gap])[0]), abs=1e-4
    )
    found = tj.load(ESM, {"task": "contacts"})(proteins)[0]
    difference = np.abs(found - reference("contacts", place=ESM, sequence=proteins[0])).max()
    print(f"\ncontacts within {difference:.1e}")
    assert difference < 1e-3
