"""Several runs on one page."""

import contextlib
import os
from collections.abc import Sequence

from transformer_jax.config.schema import PATH_SETTINGS, Config, Source
from transformer_jax.errors import UserError, redact
from transformer_jax.report import pictures, run_report
from transformer_jax.training.metrics import read_rows
from transformer_jax.training.run_folder import SCORES, RunFolder
from transformer_jax.utils.storage import DamagedFileError


def compare(runs: Sequence[Source], out: Source) -> None:
    """Writes an HTML page to `out` with the runs' curves, scores and differing settings.

    tj.compare(["runs/small", "runs/large"], "comparison.html")
    """
    pictures.check_suffix(os.fspath(out), (".html",))
    folders = {folder.path: folder for folder in map(RunFolder, runs)}
    if not folders:
        raise UserError("There is nothing to compare. Name some runs.")
    names = [path.rpartition("/")[2] for path in folders]
    if len(set(names)) < len(names):
        names = [os.path.relpath(path, os.path.commonpath(list(folders))) for path in folders]
    summaries = dict(zip(names, map(summary, folders.values()), strict=True))
    pictures.write_page(run_report.render_comparison(summaries), os.fspath(out))


def summary(folder: RunFolder) -> run_report.Summary:
    """A run's metrics, scores and settings. An unfinished run is scored by its best loss."""
    if (stored := folder.settings()) is None:
        raise UserError(f"{folder} is not a run: it has no config.yaml of one. Check the path.")
    rows, scores = read_rows(folder), {}
    with contextlib.suppress(DamagedFileError):
        scores = folder.read_json(SCORES, {})
    if validated := [(row["valid_loss"], row["step"]) for row in rows if "valid_loss" in row]:
        loss, step = min(validated)
        scores = scores if scores.get("step") == step else {"step": step, "loss": loss}
    # A report gets passed around, and an address of data may hold a password.
    settings = {
        k: v for k, v in Config().overridden(stored).flat().items() if k not in PATH_SETTINGS
    }
    digests = {key: value[:8] for key, value in folder.facts.get("fingerprints", {}).items()}
    settings |= {f"{key} (a digest of its content)": value for key, value in digests.items()}
    if start := stored["model"]["pretrained"]:
        settings["model.pretrained"] = redact(start).rpartition("/")[2]
    return run_report.Summary(rows, scores, settings)
