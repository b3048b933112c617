"""Labels for the tasks that classify: choosing them, numbering them, and scoring predictions."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
from jaxtyping import Bool, Float, Int

from transformer_jax.data.formats.labels import label_key
from transformer_jax.errors import UserError, printable
from transformer_jax.tasks.base import Scores


def softmax(logits: Float[np.ndarray, "*batch labels"]) -> Float[np.ndarray, "*batch labels"]:
    powers = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return np.asarray(powers / powers.sum(axis=-1, keepdims=True))


def choose_labels(in_data: Iterable[str], pretrained: Sequence[str]) -> list[str]:
    """The starting model's labels if the data uses them, by name or number, or else the data's."""
    names = sorted(set(in_data), key=lambda name: (len(name) * name.isdecimal(), name))
    numbers = {_label_number(name, pretrained) for name in names}
    by_name = not any(label_key(name).isdecimal() for name in names)
    fits = None not in numbers and (by_name or len(numbers) == len(pretrained))
    return list(pretrained) if fits else names


def label_numbers(names: Iterable[str], labels: Sequence[str]) -> dict[str, int]:
    """Maps each name to its index among the model's labels, and refuses any that has none."""
    numbers = {name: _label_number(name, labels) for name in set(names)}
    if unknown := sorted(name for name, number in numbers.items() if number is None):
        raise UserError(
            f"The data has the label {unknown[0]!r}, and the model's are "
            f"{printable(', '.join(labels))}. "
            "Use those, or their numbers from 0. If that is a header, name data.columns."
        )
    return {name: number or 0 for name, number in numbers.items()}


def _label_number(name: str, labels: Sequence[str]) -> int | None:
    if name in labels:
        return labels.index(name)
    name, keys = label_key(name), list(map(label_key, labels))
    if name in keys:
        return keys.index(name)
    # If the labels are numbers themselves, a number is a name and never an index.
    is_index = name.isdecimal() and not any(map(str.isdecimal, keys))
    return int(name) if is_index and int(name) < len(labels) else None


def class_scores(
    truth: Int[np.ndarray, "examples"], predicted: Int[np.ndarray, "examples"], classes: int
) -> Scores:
    """With two classes, F1 is the second one's. With more, it is the mean over those that occur."""
    right, true, chosen = (
        np.bincount(x, minlength=classes) for x in (truth[truth == predicted], truth, predicted)
    )
    f1 = 2 * right / np.maximum(true + chosen, 1)
    count = float(len(truth))
    spread = math.sqrt((count**2 - true @ true) * (count**2 - chosen @ chosen))
    return {
        "accuracy": float(right.sum() / count),
        "f1": float(f1[1] if classes == 2 else f1[true + chosen > 0].mean()),
        "matthews": float((right.sum() * count - true @ chosen) / spread) if spread else 0.0,
    }


def multi_label_scores(
    truth: Bool[np.ndarray, "examples labels"], predicted: Bool[np.ndarray, "examples labels"]
) -> Scores:
    """An example is right if all its labels are. F1 is the mean over the labels that occur."""
    right, counted = (truth & predicted).sum(axis=0), truth.sum(axis=0) + predicted.sum(axis=0)
    occurs = counted > 0
    return {
        "accuracy": float((truth == predicted).all(axis=1).mean()),
        "f1": float(np.mean(2 * right[occurs] / counted[occurs])) if occurs.any() else 1.0,
        "micro_f1": float(2 * right.sum() / counted.sum()) if occurs.any() else 1.0,
    }
