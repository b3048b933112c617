import json

import numpy as np
import pytest
from PIL import Image

import transformer_jax as tj
from tests.parity.compare import MEDIA
from transformer_jax import cli
from transformer_jax.data.formats.coco import Scene, Thing
from transformer_jax.tasks.vision.detection import average_precision

SMALL = {"model.image_size": 16, "model.width": 16, "model.heads": 2}
SHORT = {"train.steps": 30, "train.batch_size": 8, "data.holdout": 0.2}


def noise(seed, size=(20, 24)):
    return np.random.default_rng(seed).integers(100, size=(*size, 3), dtype=np.uint8)


@pytest.fixture(scope="module")
def classes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("classes")
    for channel, name in enumerate(["warm", "leafy"]):
        (folder / name).mkdir()
        for number in range(15):
            pixels = noise([channel, number]) + np.uint8(150 * (np.arange(3) == channel))
            Image.fromarray(pixels).save(folder / name / f"{number}.png")
    return folder


@pytest.mark.parametrize(
    ("preset", "changes"),
    [
        ("image-classification", SMALL | {"model.layers": 1}),
        ("swin", SMALL | {"model.stages": "2,1"}),
        (
            "image-classification",
            {"model.pretrained": MEDIA / "vit", "optimizer.learning_rate": 0.02},
        ),
    ],
    ids=["vit", "swin", "fine-tuned"],
)
def test_a_classifier_learns_class_folders_and_shows_where_it_looks(
    preset, changes, classes, tmp_path
):
    classify = tj.load(
        tj.train(preset, tmp_path / "run", {"data.train": classes} | SHORT | changes)
    )
    assert (classify.evaluate()["examples"], classify.evaluate()["accuracy"]) == (6, 1)
    found = classify.plot(classes / "warm", tmp_path / "a.png")
    assert [result["label"] for result in found] == ["warm"] * 15
    assert classify(np.asarray(Image.open(found[0]["file"])))["score"] == pytest.approx(
        found[0]["score"]
    )
    maps = classify.attention(found[0]["file"])
    assert maps.views[0].patches[1:] == (4, 4)
    assert len(maps.figure().axes[0].images) == 2  # the picture, and the shade over it
    assert "data:image/jpeg" in maps.page()


def test_each_picture_comes_once_an_epoch_and_is_augmented_only_in_training(classes):
    settings = {
        "data.train": classes,
        "train.batch_size": 8,
        "train.epochs": 2,
        "model.layers": 1,
    } | SMALL
    experiment = tj.prepare("image-classification", settings)
    pixels = [x.tobytes() for b in experiment.batches(3) for x in b["pixels"][b["weights"] > 0]]
    assert len(set(pixels)) == len(pixels) == 2 * (30 - len(experiment.data.valid))
    valid = experiment.task.batches(experiment.data.valid[:1], experiment.config.train.batch)
    assert np.array_equal(valid.get(0)["pixels"], valid.get(1)["pixels"])


def test_a_detector_is_fine_tuned_on_new_labels_and_draws_its_boxes(tmp_path, capsys):
    coco = {"images": [], "annotations": [], "categories": [{"id": 5, "name": "spot"}]}
    for number in range(6):
        pixels = noise(number)
        pixels[4:12, 2:10] = 255
        Image.fromarray(pixels).save(tmp_path / f"{number}.png")
        coco["images"].append({"id": number, "file_name": f"{number}.png"})
        coco["annotations"] += [{"image_id": number, "category_id": 5, "bbox": [2, 4, 8, 8]}] * (
            number > 0
        )
    (tmp_path / "boxes.json").write_text(json.dumps(coco))
    settings = {"data.train": tmp_path / "boxes.json", "model.pretrained": MEDIA / "detr"}
    settings |= {"train.steps": 40, "optimizer.learning_rate": 0.02, "data.augment": "none"}
    run = tj.train("detection", tmp_path / "run", settings)
    assert run.metrics[-1]["loss"] < 0.6 * run.metrics[0]["loss"]
    arguments = ["--input", str(tmp_path / "1.png"), "--plot", str(tmp_path / "a.svg"), "--json"]
    with pytest.raises(SystemExit, match="0"):
        cli.main(["predict", run.path, *arguments, "decode.threshold=0"])
    best = json.loads(capsys.readouterr().out)["objects"][0]
    assert (best["label"], best["box"]) == ("spot", pytest.approx([2, 4, 10, 12], abs=3))
    assert "spot" in (tmp_path / "a.svg").read_text()
    assert tj.load(run).attention(tmp_path / "1.png").views[0].weights.shape[-1] == 9


def test_a_flipped_picture_has_flipped_boxes(tmp_path):
    pixels = np.zeros((66, 88, 3), np.uint8)
    pixels[:33, :22] = 255
    Image.fromarray(pixels).save(tmp_path / "a.png")
    scene = Scene(str(tmp_path / "a.png"), (Thing("red", (0, 0, 22, 33), False),), (88, 66), "")
    task, centres = tj.load(MEDIA / "detr").task, set()
    for seed in range(6):
        row = task.row(scene, ((66, 100), 2), np.random.default_rng(seed))
        centre = (np.flatnonzero(row["pixels"][0, :, 0]).mean() + 0.5) / 88
        np.testing.assert_allclose(row["boxes"][0], [centre, 0.25, 0.25, 0.5])
        centres.add(centre)
    assert len(centres) == 2


def test_average_precision_of_a_box_that_overlaps_by_seven_tenths():
    scenes = [Scene("", (Thing("a", (0, 0, 100, 100), False),), (200, 200), "")]
    told = [[{"label": "a", "score": 0.9, "box": [0, 0, 100, 72]}]]
    assert average_precision(scenes, told, ["a", "b"]) == pytest.approx({"map": 0.5, "map_50": 1})
