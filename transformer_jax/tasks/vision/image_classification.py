"""One label for a picture, by a ViT or a Swin."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jax.sharding import Mesh

from transformer_jax.data.config import DataConfig
from transformer_jax.data.formats import pictures
from transformer_jax.data.formats.pictures import Labelled
from transformer_jax.data.pipeline.examples import Arrays
from transformer_jax.errors import UserError, printable
from transformer_jax.hardware.compute import Compute
from transformer_jax.inference.config import DecodeConfig
from transformer_jax.layers.dropout import Key
from transformer_jax.models.cost import Work
from transformer_jax.models.swin import Swin
from transformer_jax.models.vit import VisionTransformer
from transformer_jax.tasks import attention_views
from transformer_jax.tasks.attention_views import View
from transformer_jax.tasks.base import (
    Batch,
    Loss,
    Result,
    Samples,
    Scores,
    Setup,
    TaskAssets,
    sample_indices,
)
from transformer_jax.tasks.file_task import FileTask, Rng, file_field
from transformer_jax.tasks.labels import choose_labels, class_scores, label_numbers, softmax
from transformer_jax.tasks.loss import cross_entropy
from transformer_jax.tasks.vision.pixels import model_inputs, run_on_pictures
from transformer_jax.utils.flax import nnx

Classifier = VisionTransformer | Swin


class ImageClassification(FileTask[Classifier]):
    name = "image-classification"
    body = "picture encoder"
    higher_is_better = ("accuracy", "f1", "matthews")
    reads_text = False
    suffixes = pictures.SUFFIXES
    plot = "pictures"

    def __init__(self, setup: Setup, known: TaskAssets) -> None:
        super().__init__(setup, known)
        model = setup.model
        self._numbers: dict[str, int] = {}
        self.kind = Swin if model.stages else VisionTransformer
        unit = model.patch_size * (
            model.window * model.widest // model.width if model.stages else 1
        )
        if model.image_size % unit:
            parts = "whole windows in every stage" if model.stages else "whole patches"
            raise UserError(
                f"model.image_size={model.image_size} must be a multiple of {unit}, for {parts}."
            )

    @classmethod
    def from_scratch(cls) -> TaskAssets:
        return TaskAssets(
            None, {"pixels": {"mean": [0.5] * 3, "deviation": [0.25] * 3, "filter": 2}}
        )

    @classmethod
    def read(cls, spec: str, config: DataConfig) -> list[Labelled]:
        return pictures.read_labelled(spec, config)

    @classmethod
    def learn(cls, examples: Sequence[Labelled], facts: dict[str, Any]) -> dict[str, Any]:
        if len(names := {example.label for example in examples}) < 2:
            raise UserError(
                f"All pictures are of one class, {min(names)!r}. Give each class a folder."
            )
        pretrained = facts.get("classes", [])
        return {
            "classes": choose_labels(names, pretrained if len(pretrained) == len(names) else [])
        }

    @property
    def labels(self) -> list[str]:
        return list(self.facts.get("classes", []))

    @property
    def row_tokens(self) -> int:
        return (self.setup.model.image_size // self.setup.model.patch_size) ** 2

    def build(self, rngs: nnx.Rngs, compute: Compute) -> Classifier:
        return self.kind(self.setup.model, len(self.labels) or 2, compute=compute, rngs=rngs)

    def work(self, batch: Batch) -> Work:
        return self.kind.work(self.setup.model)

    def as_row(self, example: Labelled) -> dict[str, Any]:
        return {"file": example.file, "label": example.label}

    def largest_row(self) -> Arrays:
        pixels = np.zeros((self.setup.model.image_size,) * 2 + (3,), np.uint8)
        return {"pixels": pixels, "targets": np.int32(0), "weights": np.float32(1)}

    def rooms(self, examples: Sequence[Labelled], training: bool) -> list[None]:
        self._numbers |= self._targets(examples)
        return [None] * len(examples)

    def _targets(self, examples: Sequence[Labelled]) -> dict[str, int]:
        return label_numbers((example.label for example in examples), self.labels)

    def row(self, example: Labelled, padded_size: None, rng: Rng) -> Arrays:
        target = np.int32(self._numbers[example.label])
        return self._pixels(example.file, rng) | {"targets": target, "weights": np.float32(1)}

    def _pixels(self, source: Any, rng: Rng = None) -> Arrays:
        picture, size = pictures.open_picture(source), self.setup.model.image_size
        resampling, augment = self.facts["pixels"]["filter"], self.setup.data.augment
        return {"pixels": pictures.square(picture, size, resampling, rng, augment)}

    def loss(
        self, model: Classifier, batch: Batch, dropout_key: Key = None, label_smoothing: float = 0.0
    ) -> Loss:
        logits = model(**model_inputs(self, batch), dropout_key=dropout_key)
        return cross_entropy(logits, batch["targets"], batch["weights"], label_smoothing)

    def predict(
        self, model: Classifier, mesh: Mesh, inputs: Mapping[int, Any], decode: DecodeConfig
    ) -> list[Result]:
        outputs = run_on_pictures(self, model, mesh, inputs.values(), self._pixels)
        probabilities = (softmax(logits) for _, logits in outputs)
        return [
            file_field(source) | {"label": self.labels[row.argmax()], "score": float(row.max())}
            for source, row in zip(inputs.values(), probabilities, strict=True)
        ]

    def assess(
        self, model: Classifier, mesh: Mesh, examples: Sequence[Labelled], loss: float
    ) -> tuple[Scores, Samples]:
        outputs = run_on_pictures(
            self, model, mesh, (example.file for example in examples), self._pixels
        )
        predicted, numbers = (
            np.array([logits.argmax() for _, logits in outputs]),
            self._targets(examples),
        )
        truth = np.array([numbers[example.label] for example in examples])
        return class_scores(truth, predicted, len(self.labels)), [
            {
                "file": os.path.basename(examples[i].file),
                "label": examples[i].label,
                "output": self.labels[predicted[i]],
            }
            for i in sample_indices(len(predicted))
        ]

    def attention(
        self, model: Classifier, mesh: Mesh, given: Any, decode: DecodeConfig
    ) -> list[View]:
        """A Swin shows only its last layers, in which one window covers the whole picture."""
        pixels = self._pixels(given)["pixels"]
        layers = attention_views.weights_of_one(
            model, [model_inputs(self, {"pixels": pixels})["pixels"]]
        )["encoder"]
        if not (whole := [weights for weights in layers if len(weights) == 1]):
            raise UserError("No layer of this Swin has the whole picture in one window.")
        tokens = whole[0].shape[-1]
        side = int(tokens**0.5)
        attention_views.check_length(tokens, tokens)
        labels = ["[CLS]"] * (tokens - side**2) + [""] * side**2
        patches = attention_views.Patches(pixels, side, side)
        return [
            View(
                "encoder", labels, labels, np.concatenate(whole), patches, len(layers) - len(whole)
            )
        ]

    def brief(self, result: Result) -> Result:
        return result

    def show(self, given: Any, result: Result) -> str:
        return f"{printable(str(given))}\t{printable(result['label'])}\t{result['score']:.4f}"
