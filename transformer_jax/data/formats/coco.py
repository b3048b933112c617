"""Pictures with boxes around their objects, from a file in COCO's format."""

import json
import os
from collections import defaultdict
from typing import Any, NamedTuple

from transformer_jax.data.config import DataConfig
from transformer_jax.data.formats import media, pictures, sources
from transformer_jax.data.formats.json_lines import json_lines
from transformer_jax.data.io import files, splits
from transformer_jax.errors import UserError


class Thing(NamedTuple):
    label: str
    box: tuple[float, float, float, float]
    """Left, top, right and bottom, in pixels."""
    crowd: bool


class Scene(NamedTuple):
    file: str
    things: tuple[Thing, ...]
    size: tuple[int, int]
    """Width and height."""
    digest: str


def read_scenes(spec: str, config: DataConfig) -> list[Scene]:
    """Reads `FILE` or `FILE,FOLDER`. The file is COCO JSON, or the output of `predict --json`."""
    annotations_path, *folders = files.split_paths(spec)
    found: list[dict[str, Any]] = []
    # Splits may share their folder of pictures, so only annotation files are checked for overlap.
    annotations = {
        split: files.split_paths(value)[0]
        for split in ("train", "valid", "test")
        if (value := getattr(config, split))
    }
    for file in splits.data_files(annotations_path, config.replace(**annotations)):
        lines = file.table_lines(config.encoding)
        try:
            if file.suffix == ".json":
                items = _from_coco(json.loads("".join(lines)))
            else:
                items = [item for _, item in json_lines(lines, file.name)]
            for item in items:
                things = (
                    Thing(str(x["label"]), _box(*x["box"]), bool(x.get("crowd")))
                    for x in item["objects"]
                )
                path = _located(item["file"], file.name, folders)
                found.append({"file": path, "things": tuple(things), "stated": item.get("size")})
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(
                f"{file.name} is not in COCO's format, with images, annotations and categories: "
                f"{type(error).__name__} {error}."
            ) from None
    sources.report_size(spec, len(found), 0)
    return media.in_parallel(lambda item: _scene(**item), found)


def _from_coco(coco: Any) -> list[dict[str, Any]]:
    names = {category["id"]: category["name"] for category in coco["categories"]}
    objects = defaultdict(list)
    for annotation in coco["annotations"]:
        x, y, width, height = annotation["bbox"]
        box, label = (x, y, x + width, y + height), names[annotation["category_id"]]
        objects[annotation["image_id"]].append(
            {"label": label, "box": box, "crowd": annotation.get("iscrowd")}
        )
    if unknown := objects.keys() - {image["id"] for image in coco["images"]}:
        raise KeyError(f"no image has the id {unknown.pop()}")
    return [
        {
            "file": i["file_name"],
            "objects": objects[i["id"]],
            "size": (i.get("width"), i.get("height")),
        }
        for i in coco["images"]
    ]


def _box(left: float, top: float, right: float, bottom: float) -> tuple[float, float, float, float]:
    if not (left <= right and top <= bottom):
        raise ValueError(f"the box at {left}, {top} has a negative size")
    return float(left), float(top), float(right), float(bottom)


def _located(name: str, table: str, folders: list[str]) -> str:
    if folders:
        return media.beside(f"{folders[0]}/", name)
    inside = media.beside(table, f"images/{name}")
    return inside if os.path.exists(inside) else media.beside(table, name)


def _scene(file: str, things: tuple[Thing, ...], stated: Any) -> Scene:
    digest, size = pictures.checked(file)
    if stated and all(stated) and tuple(stated) != size:
        raise UserError(
            f"{file} is {size[0]} x {size[1]} when upright, and its boxes are for {stated[0]} x "
            f"{stated[1]}. Save the picture as it was when they were drawn."
        )
    return Scene(file, things, size, digest)
