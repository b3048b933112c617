"""Reads a run's checkpoints, checks them, and falls back on an earlier one if one is damaged.

`checkpoints/STEP` holds the state, and a record with the run's progress and each array's checksum.
The progress names the best step, so the latest and the best cannot disagree after a crash.
"""

import contextlib
import dataclasses
import functools
import json
import logging
import pathlib
import re
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from etils import epath, epy

from transformer_jax.errors import UserError
from transformer_jax.models.blueprint import Weights
from transformer_jax.training import cluster
from transformer_jax.training.checksums import checksum
from transformer_jax.training.run_folder import CHECKPOINTS, RunFolder
from transformer_jax.utils import logs
from transformer_jax.utils.storage import DamagedFileError, StorageError

with epy.lazy_imports():  # Running a published model does not wait for it.
    import orbax.checkpoint as ocp

log = logging.getLogger(__name__)

T = TypeVar("T")
GROUP_BYTES = 2**30
"""Arrays are read about this many bytes at a time, which bounds the memory of checking them."""
_OUT_OF_REACH = re.compile(
    r"\b(UNAVAILABLE|DEADLINE_EXCEEDED|PERMISSION_DENIED|UNAUTHENTICATED|RESOURCE_EXHAUSTED|ABORTED)"
)
"""TensorStore's names for failures that say nothing about the files."""


@dataclasses.dataclass
class Progress:
    """The part of a run's state that lives on the host."""

    step: int = 0
    steps: int = 0
    """The length that the run had when this was saved."""
    minutes: float | None = None
    """The `train.minutes` for which that length was fixed."""
    seconds: float = 0.0
    """The time that the run has trained for."""
    best_step: int | None = None
    best_loss: float | None = None
    """The validation loss at the best step."""
    best_by_corpus: list[dict[str, float]] = dataclasses.field(default_factory=list)
    """Each corpus's `loss_scores` at the best step."""
    ranking: list[list[Any]] = dataclasses.field(default_factory=list)
    """The best validations, best first. Each is its `validation.rank`, and then its step."""
    milestones: list[int] = dataclasses.field(default_factory=list)
    """The steps that `train.keep_every` has kept."""
    stale: int = 0
    """The number of validations since the best one."""
    total: float = 0.0
    weight: float = 0.0
    """The loss summed since the last logged row, and its weight."""
    task_metrics: dict[str, float] = dataclasses.field(default_factory=dict)
    """The task's `Loss.metrics`, summed over the same steps."""
    additions: dict[str, Any] = dataclasses.field(default_factory=dict)
    """The `Additions.record` of the optimizer and the losses that came from Python."""
    callback_state: dict[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def kept_steps(self) -> set[int]:
        """The steps whose checkpoints stay, however many later ones there are."""
        ranked = (entry[-1] for entry in self.ranking)
        return {*ranked, *self.milestones, *filter(None, [self.best_step])}


def by_name(tree: Any) -> dict[str, Any]:
    return {
        jax.tree_util.keystr(path, simple=True, separator="."): leaf
        for path, leaf in jax.tree.leaves_with_path(tree)
    }


def make_record(progress: Progress, arrays: Weights, fingerprints: Any) -> dict[str, Any]:
    """The JSON that is saved beside the arrays. The fingerprints are a copy of `run.json`'s."""
    checksums = {name: checksum(array) for name, array in arrays.items()}
    record = dataclasses.asdict(progress) | {"checksums": checksums, "fingerprints": fingerprints}
    return record | {"crc": _crc(record)}


def _crc(record: Mapping[str, Any]) -> int:
    return zlib.crc32(json.dumps(record, sort_keys=True).encode())


class _LiteralPath(type(epath.Path())):  # type: ignore[misc]
    """Orbax finds its files with `glob`, in which etils takes the folder's name for a pattern."""

    def glob(self, pattern: str) -> Iterator["_LiteralPath"]:
        return map(_LiteralPath, pathlib.Path(str(self)).glob(pattern))


class Checkpoint:
    """One saved step. Reading raises `DamagedFileError` if it differs from what was saved."""

    def __init__(self, folder: RunFolder, step: int, name: str | None = None) -> None:
        """`name` is its place in the run, if it holds frozen weights and no step."""
        folder.check_path()
        self.folder, self.step, self.name = folder, step, name or f"{CHECKPOINTS}/{step}"
        self.path: Any = (_LiteralPath if folder.local else epath.Path)(folder / self.name)

    def forget_listings(self) -> None:
        """Clears Orbax's cached listing of a bucket.

        That cache never expires, so it would miss what TensorStore, `Folder` and other hosts have
        written or deleted.
        """
        if not self.folder.local and hasattr(backend := self.path._backend, "fs"):
            backend.fs(self.path).invalidate_cache()

    @functools.cached_property
    def _record(self) -> tuple[Progress, dict[str, int] | None, dict[str, str] | None]:
        """The progress, checksums and fingerprints. Older runs have only the progress."""
        with self._reading():
            record = self.folder.read_json(f"{self.name}/progress/metadata")
            if "checksums" in record and record.pop("crc") != _crc(record):
                raise ValueError("its progress does not match its checksum")
            checksums, fingerprints = (record.pop(k, None) for k in ("checksums", "fingerprints"))
            return Progress(**record), checksums, fingerprints

    @property
    def progress(self) -> Progress:
        return self._record[0]

    @property
    def fingerprints(self) -> dict[str, str] | None:
        return self._record[2]

    @functools.cached_property
    def _stored(self) -> dict[str, jax.ShapeDtypeStruct]:
        checksums = self._record[1]
        with self._reading():
            tree = ocp.PyTreeCheckpointHandler().metadata(self.path / "state").tree
            if checksums is not None and checksums.keys() != tree.keys():
                raise ValueError("its arrays are not those that were saved")
            return {name: jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in tree.items()}

    def shapes(self, prefix: str) -> dict[str, tuple[int, ...]]:
        stored = self._stored.items()
        return {name.removeprefix(prefix): x.shape for name, x in stored if name.startswith(prefix)}

    def restore(
        self, abstract: Mapping[str, Any], prefix: str = "", unused: Sequence[str] = ()
    ) -> Weights:
        """Reads the arrays of `abstract`, with its dtypes and shardings, whatever mesh saved them.

        Their names in the checkpoint begin with `prefix`. Any other array under that prefix is an
        error, unless `unused` names it.
        """
        self._check_fit(abstract, self.shapes(prefix), unused)
        restored = {}
        for group in self._groups([prefix + name for name in abstract]):
            targets = {name: abstract[name.removeprefix(prefix)] for name in group}
            restore_args = {
                name: ocp.ArrayRestoreArgs(sharding=x.sharding) for name, x in targets.items()
            }
            with self._damaged_on_all_hosts():
                arrays = self._read(restore_args)
            self._check_sums(arrays)
            for name, target in targets.items():
                restored[name.removeprefix(prefix)] = arrays.pop(name).astype(target.dtype)
        return restored

    def read_back(self, interrupted: Callable[[], bool]) -> bool:
        """Checks every array on this host alone, without the devices. False if interrupted."""
        for group in self._groups(list(self._stored)):
            if interrupted():
                return False
            self._check_sums(self._read(dict.fromkeys(group, ocp.RestoreArgs(np.ndarray))))
        return True

    def _groups(self, names: Sequence[str]) -> Iterator[list[str]]:
        group: list[str] = []
        size = 0
        for name in names:
            group.append(name)
            size += self._stored[name].size * self._stored[name].dtype.itemsize
            if size >= GROUP_BYTES or name == names[-1]:
                yield group
                group, size = [], 0

    def _read(self, restore_args: dict[str, Any]) -> dict[str, Any]:
        shapes = {name: self._stored[name] for name in restore_args}
        with self._reading():
            args = ocp.args.PyTreeRestore(shapes, restore_args=restore_args, partial_restore=True)
            return dict(ocp.PyTreeCheckpointHandler().restore(self.path / "state", args=args))

    def _check_sums(self, arrays: Mapping[str, Any]) -> None:
        if (checksums := self._record[1]) is not None:
            for name, array in arrays.items():
                if checksum(array) != checksums[name]:
                    raise self._damaged(f"{name} does not match its checksum")

    def _check_fit(
        self, abstract: Mapping[str, Any], stored: Mapping[str, Any], unused: Sequence[str]
    ) -> None:
        needed = {name: stored[name] for name in unused} | {
            name: x.shape for name, x in abstract.items()
        }
        if "step" in needed and "step" not in stored:
            raise UserError(
                f"{self.folder} holds weights without an optimizer's state, so it cannot resume. "
                f"Start from it with model.pretrained={self.folder} and another --out."
            )
        if wrong := sorted(
            name for name in {*stored, *needed} if stored.get(name) != needed.get(name)
        ):
            advice = (
                "Train it for this task first"
                if wrong[0].startswith("head.")
                else "Undo any edit of config.yaml, and check model.context"
            )
            raise UserError(
                f"The checkpoint in {self.folder} does not fit the model: {wrong[0]} is "
                f"{stored.get(wrong[0], 'missing')} in the checkpoint and "
                f"{needed.get(wrong[0], 'unexpected')} in the model. {advice}."
            )

    @contextlib.contextmanager
    def _damaged_on_all_hosts(self) -> Iterator[None]:
        """Raises on every host if any found damage, so that all fall back together."""
        try:
            yield
        except DamagedFileError:
            cluster.on_any_host(True)
            raise
        if cluster.on_any_host(False):
            raise self._damaged("another host could not read its shards")

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        self.forget_listings()
        try:
            with logs.root_logger_preserved():
                yield
        except (StorageError, MemoryError, jax.errors.JaxRuntimeError):
            raise
        except Exception as error:  # Orbax wraps a failed read in the bare class.
            cause = error.__cause__ or error
            if isinstance(cause, jax.errors.JaxRuntimeError | MemoryError):
                raise cause from None
            reason = str(cause).split(" [")[0][:200]
            is_request = isinstance(cause, PermissionError | ConnectionError | TimeoutError)
            is_request |= type(cause).__module__.startswith(("gcsfs", "google", "aiohttp"))
            if is_request or _OUT_OF_REACH.search(reason):
                raise StorageError(
                    f"Could not read {self.path}: {reason}. Check the permissions and the "
                    "connection, then run the command again."
                ) from error
            raise self._damaged(reason) from error

    def _damaged(self, reason: str) -> DamagedFileError:
        return DamagedFileError(f"The checkpoint {self.path} is missing or damaged ({reason}).")


def finished_steps(folder: RunFolder) -> list[int]:
    """The fully written steps, newest first.

    On a disk these have been renamed into place, and on a bucket they have a marker file.
    """
    steps = [int(name) for name in folder.names(CHECKPOINTS) if re.fullmatch(r"[1-9][0-9]*", name)]
    return [
        step
        for step in sorted(steps, reverse=True)
        if folder.local or folder.has(f"{CHECKPOINTS}/{step}/commit_success.txt")
    ]


def saved_steps(folder: RunFolder) -> list[int]:
    """Like `finished_steps`, but raises if the run has lost its checkpoints."""
    steps = finished_steps(folder)
    if not steps and folder.has_saved:
        raise UserError(
            f"The checkpoints of {folder} are missing. Put its {CHECKPOINTS} folder back, "
            "or train into a new folder."
        )
    return steps


def readable(folder: RunFolder) -> Iterator[Checkpoint]:
    """The checkpoints whose records are intact, newest first."""
    for step in saved_steps(folder):
        checkpoint = Checkpoint(folder, step)
        with contextlib.suppress(DamagedFileError):
            if checkpoint.progress.step == step:
                yield checkpoint


def restore_state(folder: RunFolder, step: int, abstract: Any) -> Any:
    leaves = by_name(abstract)
    restored = Checkpoint(folder, step).restore(leaves)
    return jax.tree.unflatten(jax.tree.structure(abstract), [restored[name] for name in leaves])


def restore_newest(folder: RunFolder, abstract: Any) -> tuple[Any, Progress] | None:
    """The state and progress of the newest intact checkpoint, or None if there is none yet."""
    if not (steps := saved_steps(folder)):
        return None
    return _first_intact(
        folder, steps, lambda x: (restore_state(folder, x.step, abstract), x.progress)
    )


def none_yet(folder: RunFolder) -> UserError:
    return UserError(f"{folder} has no checkpoint yet. Let it train, then try again.")


def read_best(folder: RunFolder, read: Callable[[Checkpoint], T]) -> T:
    """Reads the best checkpoint. Before any validation, that is the latest."""
    if not (steps := saved_steps(folder)):
        raise none_yet(folder)
    intact = {checkpoint.step: checkpoint.progress for checkpoint in readable(folder)}
    # A newer checkpoint without a record may have been the best, so its damage is reported too.
    unknown = [step for step in steps if step > max(intact, default=0)]
    best = [progress.best_step or step for step, progress in intact.items()]
    return _first_intact(folder, list(dict.fromkeys([*unknown, *best, *steps])), read)


def _first_intact(folder: RunFolder, steps: Sequence[int], read: Callable[[Checkpoint], T]) -> T:
    damage: list[str] = []
    for step in steps:
        try:
            result = read(Checkpoint(folder, step))
        except DamagedFileError as error:
            damage.append(str(error))
            continue
        if damage:
            log.warning("%s Step %d is used instead.", " ".join(damage), step)
        return result
    raise UserError(f"{damage[0]} The run has no sound one. Copy the whole run folder again.")
