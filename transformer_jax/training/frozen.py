"""The weights that a run takes from another model and never changes: its base, and its teacher.

They are in no checkpoint. `checkpoints/base.json` names the model, and has a checksum of each
array, so that another model is never taken for it. `checkpoints/base` may hold one exact copy.
"""

import dataclasses
import logging
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp

from transformer_jax.errors import UserError, redact
from transformer_jax.layers.parameters import Roles
from transformer_jax.training import cluster, saver
from transformer_jax.training.checkpoints import Checkpoint
from transformer_jax.training.checksums import checksum
from transformer_jax.training.run_folder import CHECKPOINTS, CONFIG, RunFolder
from transformer_jax.utils.storage import DamagedFileError

log = logging.getLogger(__name__)

BASE, TEACHER = "base", "teacher"
SETTINGS = {BASE: "model.pretrained", TEACHER: "tuning.teacher"}
Shapes = Mapping[str, jax.ShapeDtypeStruct]
NamedArrays = Iterator[tuple[str, jax.Array]]
Read = Callable[[Shapes, Roles], NamedArrays]


class StoredArray(NamedTuple):
    shape: list[int]
    dtype: str
    checksum: int | None = None
    """None until it is first read."""


@dataclasses.dataclass
class FrozenModel:
    part: str
    """BASE or TEACHER."""
    model: str
    revision: str | None
    """The commit of a model on the hub."""
    is_copied: bool
    arrays: dict[str, StoredArray]
    read_source: Read
    needed_by: str = "This run"

    @classmethod
    def of_run(
        cls, folder: RunFolder, part: str, path: str, open_model: Callable[[str, str | None], Any]
    ) -> Self:
        """A run's record. `path` is where the model is now, and `open_model` gives its `Origin`."""
        name = f"{CHECKPOINTS}/{part}"
        if not folder.has(f"{name}.json"):
            raise UserError(f"{folder / name}.json is missing. Copy the whole run folder again.")
        record = folder.read_json(f"{name}.json")
        try:
            model, revision, is_copied = (record[key] for key in ("model", "revision", "is_copied"))
            arrays = {key: StoredArray(*entry) for key, entry in record["arrays"].items()}
        except (KeyError, TypeError, AttributeError):
            raise DamagedFileError(f"{folder / name}.json is damaged. Copy it again.") from None
        if redact(path) != model:
            model, revision = redact(path), None

        def from_copy(shapes: Shapes, roles: Roles) -> NamedArrays:
            copy, unused = Checkpoint(folder, 0, name), [*arrays.keys() - shapes.keys()]
            yield from copy.restore(shapes, unused=unused).items()

        def from_model(shapes: Shapes, roles: Roles) -> NamedArrays:
            try:
                yield from open_model(path, revision).weights(shapes, roles, new_head=False)
            except UserError as error:
                raise UserError(
                    f"{folder} needs its {part}, {model}, which it does not hold. If that has "
                    f"moved, change {SETTINGS[part]} in the run's {CONFIG}. {error}"
                ) from None

        read = from_copy if is_copied else from_model
        return cls(part, model, revision, is_copied, arrays, read, folder.path)

    def read(self, shapes: Shapes, roles: Roles) -> NamedArrays:
        """Yields each array as it is stored, with the sharding of its entry in `shapes`.

        An array that is not frozen, such as a head that starts from the same model, passes through.
        """
        stored = {
            name: x.update(shape=tuple(entry.shape), dtype=jnp.dtype(entry.dtype))
            for name, x in shapes.items()
            if (entry := self.arrays.get(name))
        }
        for name, array in self.read_source({**shapes, **stored}, roles):
            if entry := self.arrays.get(name):
                found = checksum(array)
                if entry.checksum not in (None, found):
                    raise UserError(
                        f"{self.needed_by} was trained with another {self.part} than {self.model} "
                        f"is now: {name} differs. Name the original as {SETTINGS[self.part]} in "
                        f"the run's {CONFIG}."
                    )
                self.arrays[name] = entry._replace(checksum=found)
            yield name, array

    def save(self, folder: RunFolder, shapes: Shapes, roles: Roles) -> None:
        """Writes the record and any copy into a new run. The arrays must have been read."""
        name = f"{CHECKPOINTS}/{self.part}"
        cluster.on_first_host(lambda: folder.remove_tree(name))  # of a run that never saved
        if self.is_copied:
            arrays = dict(self.read({key: shapes[key] for key in self.arrays}, roles))
            saver.save_once(Checkpoint(folder, 0, name), arrays)
        elif self.part == BASE:
            log.info("The run does not copy %s, and needs it whenever it is loaded.", self.model)
        record = {key: getattr(self, key) for key in ("model", "revision", "is_copied", "arrays")}
        inner = RunFolder(folder / CHECKPOINTS)
        cluster.on_first_host(lambda: inner.write_json(f"{self.part}.json", record))
