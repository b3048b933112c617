"""Boxes around the objects in a picture, by DETR, and COCO's mean average precision."""

import contextlib
import io
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from transformer_jax.data.config import DataConfig
from transformer_jax.data.formats import coco, pictures
from transformer_jax.data.formats.coco import Scene
from transformer_jax.data.pipeline.examples import Arrays
from transformer_jax.errors import UserError, printable
from transformer_jax.hardware.compute import Compute
from transformer_jax.inference.config import DecodeConfig
from transformer_jax.layers.dropout import Key
from transformer_jax.models import resnet
from transformer_jax.models.cost import Work
from transformer_jax.models.detr import Detr
from transformer_jax.tasks import attention_views
from transformer_jax.tasks.attention_views import View
from transformer_jax.tasks.base import (
    Batch,
    Loss,
    Result,
    Samples,
    Scores,
    TaskAssets,
    sample_indices,
)
from transformer_jax.tasks.file_task import FileTask, Rng, file_field
from transformer_jax.tasks.labels import choose_labels, label_numbers, softmax
from transformer_jax.tasks.vision.matching import matching_loss
from transformer_jax.tasks.vision.pixels import model_inputs, run_on_pictures
from transformer_jax.utils.extras import need
from transformer_jax.utils.flax import nnx

Size = tuple[int, int]
"""Height and width."""
PaddedSize = tuple[Size, int]
"""The canvas that a picture is padded to, and the number that its objects are padded to."""


class Detection(FileTask[Detr]):
    name = "detection"
    aliases = ("object-detection",)
    body = "detector"
    higher_is_better = ("map", "map_50")
    reads_text = False
    suffixes = pictures.SUFFIXES
    plot = "boxes"

    @classmethod
    def from_scratch(cls) -> TaskAssets:
        raise UserError(
            "A detector needs a trained ResNet. Add model.pretrained=facebook/detr-resnet-50."
        )

    @classmethod
    def read(cls, spec: str, config: DataConfig) -> list[Scene]:
        return coco.read_scenes(spec, config)

    @classmethod
    def learn(cls, examples: Sequence[Scene], facts: dict[str, Any]) -> dict[str, Any]:
        if not (names := {thing.label for scene in examples for thing in scene.things}):
            raise UserError("No picture of data.train has an object. Add annotations.")
        return {"objects": choose_labels(names, facts.get("objects", []))}

    @property
    def labels(self) -> list[str]:
        return list(self.facts.get("objects", []))

    @property
    def row_tokens(self) -> int:
        return max(self.setup.model.image_size**2 * 5 // (3 * resnet.STRIDE**2), 1)

    def build(self, rngs: nnx.Rngs, compute: Compute) -> Detr:
        return Detr(self.setup.model, len(self.labels), compute=compute, rngs=rngs)

    def work(self, batch: Batch) -> Work:
        _, height, width, _ = batch["pixels"].shape
        return Detr.work(self.setup.model, len(self.labels) + 1, height * width)

    def as_row(self, example: Scene) -> dict[str, Any]:
        return {"file": example.file, "objects": [thing._asdict() for thing in example.things]}

    def _scaled(self, width: int, height: int) -> Size:
        """The shorter side gets `image_size`, unless the longer would then pass 5/3 of that."""
        short, long, side = min(width, height), max(width, height), self.setup.model.image_size
        exact = min(side, side * 5 // 3 * short / long)
        sides = max(round(exact), 1), int(exact * long / short)
        return sides if height <= width else (sides[1], sides[0])

    def _pixels(self, source: Any, canvas: Size | None = None, flip: bool = False) -> Arrays:
        """Resizes and pads a picture: by default to one of a few sizes, to compile less."""
        picture, step = pictures.open_picture(source), max(self.setup.model.image_size // 3, 1)
        size = self._scaled(*picture.size)
        pixels = np.asarray(picture.resize(size[::-1], self.facts["pixels"]["filter"]))
        padding = (
            np.subtract(canvas, size)
            if canvas
            else (self.setup.model.image_size - np.array(size)) % step
        )
        padded = np.pad(
            pixels[:, ::-1] if flip else pixels, [(0, padding[0]), (0, padding[1]), (0, 0)]
        )
        return {
            "pixels": padded,
            "sizes": np.array(size, np.int32),
            "original": np.array(picture.size, np.int32),
        }

    def largest_row(self) -> Arrays:
        side = self.setup.model.image_size
        pixels = np.zeros((side, side * 5 // 3, 3), np.uint8)
        return {"pixels": pixels, "sizes": np.array([0, 0], np.int32)} | self._targets([], [], 1)

    def rooms(self, examples: Sequence[Scene], training: bool) -> list[PaddedSize]:
        """One canvas for upright pictures, and one for the others."""
        label_numbers((thing.label for e in examples for thing in e.things), self.labels)
        max_objects, fullest = max((sum(not t.crowd for t in e.things), e.file) for e in examples)
        if max_objects > (queries := self.setup.model.queries):
            raise UserError(
                f"{fullest} has {max_objects} objects, and this model finds {queries}. Cut it up."
            )
        sizes = np.array([self._scaled(*example.size) for example in examples])
        upright = sizes[:, 0] > sizes[:, 1]
        canvases = {
            kind: tuple(sizes[upright == kind].max(axis=0).tolist()) for kind in set(upright)
        }
        return [(canvases[kind], max(max_objects, 1)) for kind in upright]

    def row(self, example: Scene, padded_size: PaddedSize, rng: Rng) -> Arrays:
        flip = pictures.flips(rng, self.setup.data.augment)
        things = [thing for thing in example.things if not thing.crowd]
        corners = np.clip(np.reshape([t.box for t in things], (-1, 2, 2)) / example.size, 0, 1)
        boxes = np.concatenate([corners.mean(axis=1), corners[:, 1] - corners[:, 0]], axis=1)
        boxes[:, 0] = 1 - boxes[:, 0] if flip else boxes[:, 0]
        numbers = label_numbers((thing.label for thing in things), self.labels)
        labels = [numbers[thing.label] for thing in things]
        return self._pixels(example.file, padded_size[0], flip) | self._targets(
            labels, boxes, padded_size[1]
        )

    def _targets(self, labels: Sequence[int], boxes: Any, max_objects: int) -> Arrays:
        padding = (0, max_objects - len(labels))
        return {
            "targets": np.pad(np.array(labels, np.int32), padding),
            "boxes": np.pad(np.float32(boxes).reshape(-1, 4), (padding, (0, 0))),
            "real": np.arange(max_objects) < len(labels),
            "weights": np.float32(1),
        }

    def loss(
        self, model: Detr, batch: Batch, dropout_key: Key = None, label_smoothing: float = 0.0
    ) -> Loss:
        detections = model(**model_inputs(self, batch), dropout_key=dropout_key)
        losses = jax.vmap(matching_loss)(
            detections, batch["targets"], batch["boxes"], batch["real"]
        )
        total = (losses * batch["weights"]).sum()
        return Loss(total, total, batch["weights"].sum())

    def _objects(self, model: Detr, mesh: Mesh, inputs: Iterable[Any]) -> Iterator[list[Result]]:
        """What each query found, in the queries' order."""
        for prepared, (logits, boxes) in run_on_pictures(self, model, mesh, inputs, self._pixels):
            centres, halves = boxes[:, :2], boxes[:, 2:] / 2
            corners = np.hstack([centres - halves, centres + halves]) * np.tile(
                prepared["original"], 2
            )
            yield [
                {
                    "label": self.labels[probabilities.argmax()],
                    "score": float(probabilities.max()),
                    "box": box.round(2).tolist(),
                }
                for probabilities, box in zip(softmax(logits)[:, :-1], corners, strict=True)
            ]

    def predict(
        self, model: Detr, mesh: Mesh, inputs: Mapping[int, Any], decode: DecodeConfig
    ) -> list[Result]:
        return [
            file_field(source)
            | {"objects": [objects[i] for i in _most_confident(objects, decode.threshold)]}
            for source, objects in zip(
                inputs.values(), self._objects(model, mesh, inputs.values()), strict=True
            )
        ]

    def assess(
        self, model: Detr, mesh: Mesh, examples: Sequence[Scene], loss: float
    ) -> tuple[Scores, Samples]:
        predicted = list(self._objects(model, mesh, (scene.file for scene in examples)))
        return average_precision(examples, predicted, self.labels), [
            {
                "file": os.path.basename(examples[i].file),
                "output": ", ".join(
                    predicted[i][n]["label"] for n in _most_confident(predicted[i], 0.5)
                ),
                "reference": ", ".join(thing.label for thing in examples[i].things),
            }
            for i in sample_indices(len(predicted))
        ]

    def attention(self, model: Detr, mesh: Mesh, given: Any, decode: DecodeConfig) -> list[View]:
        """The cross-attention of each detected object's query, in order of confidence."""
        (objects,) = self._objects(model, mesh, [given])
        kept = _most_confident(objects, decode.threshold) or _most_confident(objects, 0)[:1]
        size = self._scaled(*pictures.open_picture(given).size)
        pixels = self._pixels(given, size)["pixels"]
        layers = attention_views.weights_of_one(
            model, [model_inputs(self, {"pixels": pixels})["pixels"]], skipped="encoder"
        )["cross"]
        rows, columns = (-(-side // resnet.STRIDE) for side in size)
        labels = [f"{objects[i]['label']} {objects[i]['score']:.2f}" for i in kept]
        patches, weights = (
            attention_views.Patches(pixels, rows, columns),
            np.concatenate(layers)[:, :, kept],
        )
        return [View("cross", labels, [""] * (rows * columns), weights, patches)]

    def brief(self, result: Result) -> Any:
        return result["objects"]

    def show(self, given: Any, result: Result) -> str:
        parts = (
            f"{one['label']} {one['score']:.2f} {[round(edge) for edge in one['box']]}"
            for one in result["objects"]
        )
        return "\t".join(map(printable, [str(given), *parts]))


def _most_confident(objects: Sequence[Result], threshold: float) -> list[int]:
    order = sorted(range(len(objects)), key=lambda i: -objects[i]["score"])
    return [i for i in order if objects[i]["score"] >= threshold]


def average_precision(
    scenes: Sequence[Scene], predicted: Sequence[Sequence[Result]], labels: Sequence[str]
) -> Scores:
    """By COCO's own scorer: over overlaps from 0.5 to 0.95, and at 0.5 alone."""
    truth = [[thing._asdict() for thing in scene.things] for scene in scenes]
    numbers = label_numbers(
        (one["label"] for group in (*truth, *predicted) for one in group), labels
    )

    def as_coco(objects: Sequence[Sequence[Result]]) -> Any:
        listed: list[Any] = [
            (image, one, *one["box"]) for image, group in enumerate(objects) for one in group
        ]
        annotations = [
            {
                "id": n,
                "image_id": image,
                "category_id": numbers[one["label"]],
                "score": one.get("score"),
            }
            | {"bbox": [x, y, right - x, low - y], "area": (right - x) * (low - y)}
            | {"iscrowd": int(one.get("crowd", 0))}
            for n, (image, one, x, y, right, low) in enumerate(listed, 1)
        ]
        dataset = need("pycocotools.coco", "vision").COCO()
        dataset.dataset = {
            "images": [{"id": n} for n in range(len(objects))],
            "annotations": annotations,
        }
        dataset.dataset["categories"] = [{"id": n} for n in range(len(labels))]
        dataset.createIndex()
        return dataset

    with contextlib.redirect_stdout(io.StringIO()):
        scorer = need("pycocotools.cocoeval", "vision").COCOeval(
            as_coco(truth), as_coco(predicted), "bbox"
        )
        for stage in (scorer.evaluate, scorer.accumulate, scorer.summarize):
            stage()
    return {"map": max(float(scorer.stats[0]), 0.0), "map_50": max(float(scorer.stats[1]), 0.0)}
