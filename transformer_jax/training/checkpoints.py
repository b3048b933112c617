"""Checkpoints, through Orbax: written in the background, and visible only once whole.

`checkpoints/STEP` holds the state and the run's progress, which names the best step. Saving them
as one makes it impossible for the latest and the best to disagree after a crash.
"""

import contextlib
import dataclasses
import logging
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
from etils import epath, epy

from transformer_jax.errors import UserError
from transformer_jax.models.blueprint import Weights
from transformer_jax.training.run_folder import CHECKPOINTS, RunFolder

with epy.lazy_imports():  # Running a published model does not wait for it.
    import orbax.checkpoint as ocp


@dataclasses.dataclass
class Progress:
    """What a run knows apart from its arrays."""

    step: int = 0
    steps: int = 0
    """The length that the run had when this was saved."""
    best_step: int | None = None
    best_loss: float | None = None
    stale: int = 0
    """Validations since the best."""
    total: float = 0.0
    weight: float = 0.0
    """The loss summed since the last logged row, and its weight."""


def _by_name(tree: Any) -> dict[str, Any]:
    return {
        jax.tree_util.keystr(path, simple=True, separator="."): leaf
        for path, leaf in jax.tree.leaves_with_path(tree)
    }


class _LatestAndBest:
    best: int | None = None

    def should_preserve(self, checkpoints: Sequence[Any], *, context: Any) -> list[bool]:
        latest = max((checkpoint.step for checkpoint in checkpoints), default=None)
        return [checkpoint.step in (latest, self.best) for checkpoint in checkpoints]


@dataclasses.dataclass
class _LateWrites:
    """After one write of a save has failed, each of the others would print a traceback."""

    previous: Callable[[Any], Any]

    def __call__(self, report: Any) -> None:
        if report.object is not None or str(report.exc_value) != "Event loop is closed":
            self.previous(report)


def _not_a_failed_write(record: logging.LogRecord) -> bool:
    """Orbax logs the traceback of a failure that it also raises, and that `Saver` then explains.
    So does asyncio, for each further write that had failed by then."""
    error = record.exc_info[1] if record.exc_info else None
    is_ours = "orbax" in record.pathname or str(error).partition(": ")[2].startswith(
        "Error writing"
    )
    return not (isinstance(error, OSError | ValueError) and is_ours)


class Saver:
    def __init__(self, folder: RunFolder) -> None:
        self._folder, self._keep = folder, _LatestAndBest()
        options = ocp.CheckpointManagerOptions(
            preservation_policy=self._keep,
            cleanup_tmp_directories=True,
            async_options=ocp.AsyncOptions(post_finalization_callback=folder.note_checkpoint),
        )
        if not isinstance(sys.unraisablehook, _LateWrites):
            sys.unraisablehook = _LateWrites(sys.unraisablehook)
        for library in ("absl", "asyncio"):
            logging.getLogger(library).addFilter(_not_a_failed_write)
        with self._reporting():
            self._manager = ocp.CheckpointManager(folder / CHECKPOINTS, options=options)

    def save(self, state: Any, progress: Progress) -> None:
        """Returns once the arrays are copied."""
        items = ocp.args.Composite(
            state=ocp.args.PyTreeSave(_by_name(state)),
            progress=ocp.args.JsonSave(dataclasses.asdict(progress)),
        )
        with self._reporting():
            self._manager.wait_until_finished()
            self._keep.best = progress.best_step
            self._manager.save(progress.step, args=items, force=True)

    def check(self) -> None:
        """Raises if a save has failed in the background."""
        with self._reporting():
            self._manager.check_for_errors()

    def close(self) -> None:
        with self._reporting():
            self._manager.wait_until_finished()
            self._manager.check_for_errors()
            self._manager.close()

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError.
            cause = str(error).split(" [")[0].rpartition('": ')[2]
            raise UserError(
                f"Could not save a checkpoint in {self._folder}: {cause}. Earlier checkpoints are "
                "unharmed. Free some space there, then run the same command to resume."
            ) from error


def latest_progress(folder: RunFolder) -> Progress | None:
    """None for a run that has not yet saved."""
    steps = []
    if folder.has(CHECKPOINTS):
        names = ocp.step.standard_name_format()
        steps = [found.step for found in names.find_all(folder / CHECKPOINTS)]
    if not steps:
        if folder.has_saved:
            raise UserError(
                f"The checkpoints of {folder} are missing. Put its {CHECKPOINTS} folder back, "
                "or train into a new folder."
            )
        return None
    with _reading(folder, max(steps)):
        return Progress(**folder.read_json(f"{CHECKPOINTS}/{max(steps)}/progress/metadata"))


def restore_state(folder: RunFolder, step: int, abstract: Any) -> Any:
    wanted = _by_name(abstract)
    found = restore(folder, step, wanted)
    return jax.tree.unflatten(jax.tree.structure(abstract), [found[name] for name in wanted])


def best(folder: RunFolder, averaged: bool) -> tuple[int, str]:
    """The step and the prefix of the best weights. Before any validation, those are the latest."""
    if (progress := latest_progress(folder)) is None:
        raise UserError(f"{folder} has no checkpoint yet. Let it train, then try again.")
    return progress.best_step or progress.step, "average." if averaged else "weights."


def stored_shapes(folder: RunFolder, step: int, prefix: str) -> dict[str, tuple[int, ...]]:
    with _reading(folder, step):
        place = epath.Path(folder / f"{CHECKPOINTS}/{step}/state")
        stored = ocp.PyTreeCheckpointHandler().metadata(place).tree
    return {
        n.removeprefix(prefix): tuple(x.shape) for n, x in stored.items() if n.startswith(prefix)
    }


def restore(
    folder: RunFolder,
    step: int,
    wanted: Mapping[str, Any],
    prefix: str = "",
    spare: Sequence[str] = (),
) -> Weights:
    """Each device reads its own shards, whatever mesh saved them. Only `spare` may be left over."""
    have = stored_shapes(folder, step, prefix)
    need = {name: have[name] for name in spare} | {name: x.shape for name, x in wanted.items()}
    if wrong := sorted(name for name in {*have, *need} if have.get(name) != need.get(name)):
        advice = (
            "Train it for this task first"
            if wrong[0].startswith("head.")
            else "Undo any edit of config.yaml, and check model.context"
        )
        raise UserError(
            f"The checkpoint in {folder} does not fit the model: {wrong[0]} is "
            f"{have.get(wrong[0], 'missing')} in the checkpoint and "
            f"{need.get(wrong[0], 'unexpected')} in the model. {advice}."
        )
    named = {prefix + name: x for name, x in wanted.items()}
    how = ocp.checkpoint_utils.construct_restore_args(named)
    args = ocp.args.Composite(
        state=ocp.args.PyTreeRestore(named, restore_args=how, partial_restore=True)
    )
    with _reading(folder, step), ocp.Checkpointer(ocp.CompositeCheckpointHandler()) as reader:
        found = reader.restore(folder / f"{CHECKPOINTS}/{step}", args=args)["state"]
    return {name: found[prefix + name] for name in wanted}


@contextlib.contextmanager
def _reading(folder: RunFolder, step: int) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Orbax wraps a failed read in the bare class.
        raise UserError(
            f"The checkpoint {folder / CHECKPOINTS}/{step} is missing or damaged "
            f"({str(error)[:200]}). Copy the whole run folder again."
        ) from error
