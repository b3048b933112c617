"""What may change when a run is resumed."""

from collections.abc import Mapping

from transformer_jax.config import PLACES, Config
from transformer_jax.errors import UserError
from transformer_jax.training.run_folder import CONFIG, RunFolder

MAY_CHANGE = (
    *("train.steps", "train.epochs", "train.patience"),
    *("mesh.", "compute.", "precision", "train.accumulate"),
    *("train.log_every", "train.eval_every", "train.checkpoint_"),
    *("train.profile_step", "train.peak_teraflops"),
    *set(PLACES) - {"model.pretrained"},  # What these hold is compared by its fingerprint.
)


def check_settings(folder: RunFolder, saved: Config, config: Config) -> None:
    old, new = saved.flat(), config.flat()
    changes = [
        f"{key} ({old[key]} there, {new[key]} here)"
        for key in new
        if old[key] != new[key] and not key.startswith(MAY_CHANGE)
    ]
    if changes:
        raise UserError(
            f"{folder} is a run with other settings: {', '.join(changes)}. Choose another --out, "
            f"or resume it as it was, with {folder / CONFIG} as the config."
        )


def check_data(folder: RunFolder, fingerprints: Mapping[str, str]) -> None:
    for key, saved in folder.facts.get("fingerprints", {}).items():
        if fingerprints.get(key) != saved:
            raise UserError(
                f"{key} does not hold what {folder} was trained with. Give the same data, from "
                "any place, or choose another --out."
            )
