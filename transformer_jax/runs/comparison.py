"""Several runs on one page."""

import contextlib
import os
from collections.abc import Mapping, Sequence

from transformer_jax.config.schema import PATH_SETTINGS, Config, Source
from transformer_jax.data.config import general_key
from transformer_jax.errors import UserError, redact
from transformer_jax.report import pictures, run_report
from transformer_jax.tasks.base import Samples, find_task
from transformer_jax.training import validation
from transformer_jax.training.metrics import VALID, read_objects, read_rows
from transformer_jax.training.run_folder import OUTPUTS, SCORES, RunFolder
from transformer_jax.utils.storage import DamagedFileError


def compare(runs: Sequence[Source], out: Source) -> None:
    """Writes an HTML page with several runs' curves, scores and differing settings.

    Translators with the same validation split are also tested against the first of them, by
    sacreBLEU's paired bootstrap.

    Args:
        runs: Their folders.
        out: The page's file.

    Example:
        tj.compare(["runs/notes", "runs/cooled"], "comparison.html")
    """
    pictures.check_suffix(os.fspath(out), (".html",))
    folders = {folder.path: folder for folder in map(RunFolder, runs)}
    if not folders:
        raise UserError("There is nothing to compare. Name some runs.")
    names = [path.rpartition("/")[2] for path in folders]
    if len(set(names)) < len(names):
        names = [os.path.relpath(path, os.path.commonpath(list(folders))) for path in folders]
    summaries = dict(zip(names, map(summary, folders.values()), strict=True))
    tables = _compared_outputs(dict(zip(names, folders.values(), strict=True)), summaries)
    pictures.write_page(run_report.render_comparison(summaries, tables), os.fspath(out))


def _compared_outputs(
    folders: Mapping[str, RunFolder], summaries: Mapping[str, run_report.Summary]
) -> dict[str, Samples]:
    """What each task says of its finished runs' outputs."""
    by_task: dict[str, dict[str, Samples]] = {}
    for name, folder in folders.items():
        outputs, run = read_objects(folder, OUTPUTS), summaries[name]
        if len(outputs) == run.scores.get("examples"):
            by_task.setdefault(run.settings["task"], {})[name] = outputs
    tables: dict[str, Samples] = {}
    for task, runs in by_task.items():
        config = Config().overridden(folders[next(iter(runs))].settings())
        tables |= find_task(task).compare_outputs(config, runs)
    return tables


def summary(folder: RunFolder) -> run_report.Summary:
    """A run's metrics, scores and settings. An unfinished run has the loss of its best step."""
    if (stored := folder.settings()) is None:
        raise UserError(f"{folder} is not a run: it has no config.yaml of one. Check the path.")
    rows, scores = read_rows(folder), {}
    with contextlib.suppress(DamagedFileError):
        scores = folder.read_json(SCORES, {})
    config, facts = Config().overridden(stored), folder.facts
    if validated := [row for row in rows if VALID + "loss" in row]:
        task, select_by = find_task(config.task), config.train.select_by
        best = min(validated, key=lambda row: validation.rank(task, select_by, row))
        loss, step = best[VALID + "loss"], best["step"]
        scores = scores if scores.get("step") == step else {"step": step, "loss": loss}
    # A report gets passed around, and an address of data may hold a password.
    places = (*PATH_SETTINGS, "decode.glossary", "decode.draft")
    settings = {k: v for k, v in config.flat().items() if general_key(k) not in places}
    digests = {key: value[:8] for key, value in facts.get("fingerprints", {}).items()}
    settings |= {f"{key} (a digest of its content)": value for key, value in digests.items()}
    if start := stored["model"]["pretrained"]:
        settings["model.pretrained"] = redact(start).rpartition("/")[2]
    if facts.get("own_optimizer"):
        settings["optimizer.name"] = "given in Python"
    if losses := facts.get("added_losses"):
        settings["added losses"] = ", ".join(losses)
    if parent := facts.get("branch"):
        settings["branch of"] = f"{parent['run'].rpartition('/')[2]}, at step {parent['step']}"
    return run_report.Summary(rows, scores, settings)
