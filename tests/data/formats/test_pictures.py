import json
import shutil
import sys

import numpy as np
import pytest
from PIL import Image

import transformer_jax as tj
from transformer_jax.data.config import DataConfig
from transformer_jax.data.formats import coco, pictures

GREY = np.repeat(np.arange(0, 240, 40, dtype=np.uint8)[None], 4, axis=0)


def save(path, picture=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (picture or Image.fromarray(GREY)).save(path, **options)
    return path


def turned():
    exif = Image.Exif()
    exif[0x0112] = 6
    return {"picture": Image.fromarray(np.rot90(GREY)), "exif": exif}


@pytest.mark.parametrize(
    ("name", "how"),
    [
        ("turned.png", turned()),
        ("GREY.JPG", {"quality": 100}),
        ("cmyk.jpg", {"picture": Image.fromarray(GREY).convert("CMYK"), "quality": 100}),
        ("palette.gif", {}),
        ("deep.png", {"picture": Image.fromarray(GREY.astype(np.uint16) * 257)}),
        ("clear.png", {"picture": Image.fromarray(np.dstack([0 * GREY] * 3 + [255 - GREY]))}),
    ],
)
def test_a_photo_as_people_have_it_gives_the_plain_ones_pixels(name, how, tmp_path):
    found = np.asarray(pictures.open_picture(save(tmp_path / name, **how)), int)
    np.testing.assert_allclose(found, np.dstack([GREY] * 3), atol=2)


@pytest.mark.parametrize("packed", [None, "zip", "gztar"])
def test_class_folders_are_read_past_stray_files(packed, tmp_path, caplog):
    for name in ("cat/a.PNG", "cat/more/b.png", "süß hund/[c].jpg", "cat/.hidden.png"):
        save(tmp_path / "pets" / name)
    (tmp_path / "pets/notes.txt").write_text("")
    place = (
        shutil.make_archive(tmp_path / "all", packed, tmp_path, "pets")
        if packed
        else tmp_path / "pets"
    )
    found = pictures.read_labelled(str(place), DataConfig())
    assert [example.label for example in found] == ["cat", "cat", "süß hund"]
    assert "notes.txt" in caplog.text


def test_a_damaged_or_misplaced_picture_is_named(tmp_path):
    save(tmp_path / "cat/a.png")
    cut = save(tmp_path / "dog/cut.jpg", Image.effect_noise((64, 64), 50))
    cut.write_bytes(cut.read_bytes()[:900])
    with pytest.raises(tj.UserError, match=r"cut\.jpg is no readable picture"):
        pictures.read_labelled(str(tmp_path), DataConfig())
    cut.rename(tmp_path / "loose.jpg")
    with pytest.raises(tj.UserError, match=r"loose\.jpg is in no class's folder"):
        pictures.read_labelled(str(tmp_path), DataConfig())


def test_boxes_for_a_picture_of_another_size_are_refused(tmp_path):
    save(tmp_path / "images/a.png", **turned())
    image = {"id": 7, "file_name": "a.png", "width": 6, "height": 4}
    given = {"images": [image], "categories": [{"id": 3, "name": "cat"}]}
    given["annotations"] = [{"image_id": 7, "category_id": 3, "bbox": [1, 1, 2, 3]}]
    (path := tmp_path / "a.json").write_text(json.dumps(given))
    assert coco.read_scenes(str(path), DataConfig())[0].things == (("cat", (1, 1, 3, 4), False),)
    path.write_text(json.dumps(given | {"images": [image | {"width": 4, "height": 6}]}))
    with pytest.raises(tj.UserError, match="6 x 4 when upright"):
        coco.read_scenes(str(path), DataConfig())


def test_a_missing_library_gets_its_install_line(monkeypatch):
    monkeypatch.setitem(sys.modules, "PIL.Image", None)
    with pytest.raises(tj.UserError, match="pip install pillow"):
        pictures.open_picture("a.png")


def test_pictures_of_another_split_are_not_trained_on_and_case_makes_no_class(tmp_path):
    for number, name in enumerate(["cat/a", "cat/b", "Cat/c", "dog/d", "kept/dog/e"]):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (2, 2), number).save(tmp_path / f"{name}.png")
    config = DataConfig(train=str(tmp_path), valid=f"{tmp_path}/kept")
    assert [x.label for x in pictures.read_labelled(config.train, config)] == [
        "cat",
        "cat",
        "cat",
        "dog",
    ]


@pytest.mark.parametrize("split", ["validation", "valid", "dev", "test"])
def test_the_folders_of_splits_in_an_archive_are_never_classes(split, tmp_path):
    for name in ("train/cat", "train/dog", f"{split}/cat"):
        save(tmp_path / "pets" / name / "a.png")
    archive = shutil.make_archive(str(tmp_path / "pets"), "zip", tmp_path / "pets")
    with pytest.raises(tj.UserError, match="has folders for splits"):
        tj.prepare("image-classification", {"data.train": archive})
