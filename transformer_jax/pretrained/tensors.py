"""Safetensors files, whole or split, read one tensor at a time. Nothing is ever unpickled."""

import contextlib
import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (It teaches NumPy bfloat16.)
import numpy as np
import safetensors
import safetensors.numpy

from transformer_jax.errors import UserError

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
PRECISIONS = {"F32": "float32", "BF16": "bfloat16", "F16": "float16"}
FILE_BYTES = 4 * 10**9
EXPERT_NUMBER = re.compile(r"(?<=\.experts\.)\d+(?=\.)")


def files_in(folder: Path) -> list[Path]:
    """The files that a folder's weights should be in."""
    if (folder / SINGLE).is_file():
        return [folder / SINGLE]
    if not (folder / INDEX).is_file():
        return []
    try:
        names = set(json.loads((folder / INDEX).read_bytes())["weight_map"].values())
    except (ValueError, KeyError) as error:
        raise UserError(f"{folder / INDEX} is damaged ({error}). Fetch it again.") from None
    return [folder / Path(name).name for name in sorted(names)]


class Tensors:
    """A checkpoint's tensors, by their names without the prefix `base`.

    Those of a layer's experts count as one stack, with `*` in its name for their numbers.
    """

    def __init__(self, folder: Path, name: str, base: str) -> None:
        if not (paths := files_in(folder)):
            raise UserError(
                f"{name} has no {SINGLE}. Weights in pickle files such as pytorch_model.bin are "
                "never read, because that can run code. Convert them: load the model in "
                "transformers, and call save_pretrained."
            )
        self._locations: dict[str, tuple[Path, str]] = {}
        dtypes: Counter[str] = Counter()
        for path in paths:
            with _opened(path) as file:
                for key in file.keys():  # noqa: SIM118
                    modern = key.replace("Norm.gamma", "Norm.weight").replace(
                        "Norm.beta", "Norm.bias"
                    )
                    self._locations[modern.removeprefix(base)] = path, key
                    dtypes[file.get_slice(key).get_dtype()] += (
                        len(file.get_slice(key).get_shape()) > 1
                    )
        self.precision = PRECISIONS.get(max(dtypes, key=dtypes.__getitem__, default=""), "float32")
        self._stacks: dict[str, list[str]] = defaultdict(list)
        for own in filter(EXPERT_NUMBER.search, self._locations):
            members = self._stacks[stack := EXPERT_NUMBER.sub("*", own)]
            members.append(expected := stack.replace("*", str(len(members))))
            if expected not in self._locations:
                raise UserError(f"{name} lacks the tensor {expected}. Fetch it again.")
        self.names = dict.fromkeys(EXPERT_NUMBER.sub("*", own) for own in self._locations).keys()

    def read(self, name: str) -> np.ndarray:
        if name in self._stacks:
            experts = [self.read(member) for member in self._stacks[name]]
            if len({x.shape for x in experts}) > 1:
                raise UserError(f"The tensors {name} differ in shape. Fetch the model again.")
            return np.stack(experts)
        path, key = self._locations[name]
        with _opened(path) as file:  # Opened anew, so that pages once read are let go.
            return np.asarray(file.get_tensor(key))


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            yield file
    except (OSError, safetensors.SafetensorError) as error:
        raise UserError(f"{path} is missing or damaged ({error}). Fetch it again.") from None


def _unstacked(tensors: Iterable[tuple[str, np.ndarray]]) -> Iterator[tuple[str, np.ndarray]]:
    for name, tensor in tensors:
        for number, part in enumerate(tensor if "*" in name else [tensor]):
            yield name.replace("*", str(number)), part


def write(folder: Path, tensors: Iterable[tuple[str, np.ndarray]], limit: int = FILE_BYTES) -> None:
    """One file, or past the limit, several and an index. Only one file's tensors are in memory."""
    parts: list[list[str]] = []
    pending: dict[str, np.ndarray] = {}
    total = 0

    def flush() -> None:
        safetensors.numpy.save_file(pending, folder / f"{len(parts)}.part", {"format": "pt"})
        parts.append(list(pending))
        pending.clear()

    for name, tensor in _unstacked(tensors):
        if pending and sum(x.nbytes for x in pending.values()) + tensor.nbytes > limit:
            flush()
        pending[name], total = np.ascontiguousarray(tensor), total + tensor.nbytes
    flush()
    count = len(parts)
    weight_map: dict[str, str] = {}
    for number, names in enumerate(parts):
        file = f"model-{number + 1:05}-of-{count:05}.safetensors" if count > 1 else SINGLE
        (folder / f"{number}.part").rename(folder / file)
        weight_map |= dict.fromkeys(names, file)
    if count > 1:
        index = {"metadata": {"total_size": total}, "weight_map": weight_map}
        (folder / INDEX).write_text(json.dumps(index, indent=1))
