"""Checkpoints, through Orbax: written in the background, and visible only once whole.

`checkpoints/STEP` holds the state and the run's progress, which names the best step. Saving them
as one makes it impossible for the latest and the best to disagree after a crash.
"""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import orbax.checkpoint as ocp
from etils import epath

from transformer_jax.errors import UserError
from transformer_jax.models.blueprint import Weights
from transformer_jax.training.run_folder import CHECKPOINTS, RunFolder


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


class Saver:
    def __init__(self, folder: RunFolder) -> None:
        self._folder, self._keep = folder, _LatestAndBest()
        options = ocp.CheckpointManagerOptions(
            preservation_policy=self._keep,
            cleanup_tmp_directories=True,
            async_options=ocp.AsyncOptions(post_finalization_callback=folder.note_checkpoint),
        )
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
            cause = str(error).split(" [source locations")[0]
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
    """Each device reads its own shards, whatever mesh saved them."""
    wanted = _by_name(abstract)
    found = _restore(folder, step, wanted, prefix="")
    return jax.tree.unflatten(jax.tree.structure(abstract), [found[name] for name in wanted])


def restore_best(folder: RunFolder, shapes: Mapping[str, Any], averaged: bool) -> Weights:
    """The best weights by validation, or before any validation, the latest."""
    if (progress := latest_progress(folder)) is None:
        raise UserError(f"{folder} has no checkpoint yet. Let it train, then try again.")
    prefix = "average." if averaged else "weights."
    wanted = {prefix + name: shape for name, shape in shapes.items()}
    found = _restore(folder, progress.best_step or progress.step, wanted, prefix)
    return {name: found[prefix + name] for name in shapes}


def _restore(folder: RunFolder, step: int, wanted: dict[str, Any], prefix: str) -> dict[str, Any]:
    place = folder / f"{CHECKPOINTS}/{step}"
    handler = ocp.CompositeCheckpointHandler()
    with _reading(folder, step), ocp.Checkpointer(handler) as reader:
        stored = ocp.PyTreeCheckpointHandler().metadata(epath.Path(place) / "state").tree
        have = {name: tuple(x.shape) for name, x in stored.items() if name.startswith(prefix)}
        need = {name: x.shape for name, x in wanted.items()}
        if wrong := sorted(name for name in {*have, *need} if have.get(name) != need.get(name)):
            raise UserError(
                f"The checkpoint in {folder} does not fit its config: {wrong[0]} is "
                f"{have.get(wrong[0], 'missing')} in the checkpoint and "
                f"{need.get(wrong[0], 'unexpected')} in the model. Undo any edit of config.yaml."
            )
        how = ocp.checkpoint_utils.construct_restore_args(wanted)
        args = ocp.args.PyTreeRestore(wanted, restore_args=how, partial_restore=True)
        return dict(reader.restore(place, args=ocp.args.Composite(state=args))["state"])


@contextlib.contextmanager
def _reading(folder: RunFolder, step: int) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # Orbax wraps a failed read in the bare class.
        raise UserError(
            f"The checkpoint {folder / CHECKPOINTS}/{step} is missing or damaged "
            f"({str(error)[:200]}). Copy the whole run folder again."
        ) from error
