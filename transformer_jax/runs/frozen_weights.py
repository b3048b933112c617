"""The weights that a run takes from other models and does not train."""

import jax

from transformer_jax.errors import redact
from transformer_jax.layers.parameters import Roles
from transformer_jax.models.blueprint import Weights
from transformer_jax.tasks.base import REFERENCE
from transformer_jax.training.frozen import BASE, TEACHER, FrozenModel, Shapes, StoredArray
from transformer_jax.training.origins import Origin, open_revision
from transformer_jax.training.run_folder import RunFolder
from transformer_jax.training.step import Trainer


class FrozenWeights:
    """The weights of `Trainer.frozen`, and the models that they come from."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._models = trainer, dict[str, FrozenModel]()
        self.weights: Weights = {}
        self._prefixes: dict[str, str] = {}
        """For BASE and TEACHER, what goes before their weights' names in the trainer's model."""
        for name in sorted(trainer.frozen):
            is_reference = name.startswith(REFERENCE)
            part = TEACHER if is_reference and trainer.task.teacher else BASE
            self._prefixes[part] = REFERENCE * is_reference

    def start(self, origin: Origin | None, teacher: Origin | None, shapes: Shapes) -> Weights:
        """Reads them for a new run. Returns them with `origin`'s other weights among `shapes`."""
        started: Weights = {}
        for part, prefix in self._prefixes.items():
            source = origin if part == BASE else teacher
            assert source is not None
            self._models[part] = self._new_model(part, source)
            started |= self._read(part, {} if prefix else shapes)
        if origin and self._prefixes.get(BASE) != "":
            started |= origin.weights(shapes, self._trainer.blueprint.roles, new_head=True)
        return started

    def resume(self, folder: RunFolder) -> None:
        """Reads those of a run that has saved, and checks that they are the same."""
        setup = self._trainer.task.setup
        for part in self._prefixes:
            path = setup.model.pretrained if part == BASE else setup.tuning.teacher
            self._models[part] = FrozenModel.of_run(folder, part, path or "", open_revision)
            self._read(part, {})

    def save(self, folder: RunFolder) -> None:
        for part, model in self._models.items():
            model.save(folder, *self._described(part))

    def _described(self, part: str) -> tuple[Shapes, Roles]:
        """The shapes of a part's weights, and all roles, by their names in its own model."""
        blueprint, prefix = self._trainer.blueprint, self._prefixes[part]
        shapes = blueprint.sharded_shapes(self._trainer.mesh)
        names = [name for name in shapes if name.startswith(REFERENCE) == bool(prefix)]
        return (
            {n.removeprefix(prefix): shapes[n] for n in names if n in self._trainer.frozen},
            {n.removeprefix(prefix): blueprint.roles[n] for n in names},
        )

    def _new_model(self, part: str, origin: Origin) -> FrozenModel:
        """Only the hub keeps a model for good. A teacher is not needed once training has ended."""
        (shapes, roles), copy = self._described(part), self._trainer.task.setup.tuning.copy_base
        is_copied = part == BASE and (origin.revision is None if copy is None else copy)
        arrays = {
            name: StoredArray(
                list(x.shape), origin.precision if roles[name].is_matrix else "float32"
            )
            for name, x in shapes.items()
        }
        return FrozenModel(
            part,
            redact(origin.path),
            origin.revision,
            is_copied,
            arrays,
            lambda shapes, roles: origin.weights(shapes, roles, new_head=True),
        )

    def _read(self, part: str, others: Shapes) -> Weights:
        trainer, (shapes, roles), found = self._trainer, self._described(part), {}
        shardings = trainer.shardings.weights
        for own_name, x in self._models[part].read({**others, **shapes}, roles):
            if (name := self._prefixes[part] + own_name) in trainer.frozen:
                # Waiting for each frees the stored array before the next is read.
                held = jax.device_put(trainer.held(name, x), shardings[name])
                self.weights[name] = x = jax.block_until_ready(held)
            found[name] = x
        return found
