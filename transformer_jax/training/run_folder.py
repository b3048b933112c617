"""A run's folder: its names, its format version, and the files that describe it."""

import os
from collections.abc import Mapping
from typing import Any

import yaml

from transformer_jax.errors import UserError
from transformer_jax.utils.storage import DamagedFileError, Folder
from transformer_jax.utils.yaml_files import read_yaml

FORMAT_VERSION = 2
"""From version 2 on, checkpoints may leave frozen weights out. See `frozen.py`."""
CONFIG, FACTS, CHECKPOINTS = "config.yaml", "run.json", "checkpoints"
METRICS, EVENTS, REPORT, SCORES = "metrics.jsonl", "tensorboard", "report.html", "scores.json"
OUTPUTS = "validation-outputs.jsonl"


def check_version(version: object, where: str) -> None:
    if not isinstance(version, int) or version > FORMAT_VERSION:
        raise UserError(
            f"{where} has format version {version}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade transformer-jax."
        )


class RunFolder(Folder):
    def settings(self) -> dict[str, Any] | None:
        """The saved config, or None if this is no run."""
        if not self.has(CONFIG):
            return None
        settings = read_yaml(self.read(CONFIG), self / CONFIG)
        if not isinstance(settings, dict) or "format_version" not in settings:
            return None
        check_version(version := settings.pop("format_version"), self.path)
        if not {"task", "data", "model", "train", "optimizer"} <= settings.keys():
            raise DamagedFileError(f"{self / CONFIG} is cut short. Copy it again.")
        decode = settings.get("decode") or {}
        if "stop" not in decode and decode.get("seed") == 0:
            del decode["seed"]  # A config without `decode.stop` has 0 for no seed.
        if version == 1:  # Its conversations were never checked.
            settings["data"] = {"role_order": "any", **settings["data"]}
        return settings

    def check_path(self) -> None:
        """Refuses a path at which Orbax would read or write other files than those named."""
        if not (self.local or self.path.startswith("gs://")):
            raise UserError(f"A run cannot be kept at {self}. Choose a local folder or gs://.")
        reserved = ["\\"] if self.local else ["\\", "::", *"*?[]#"]
        found = [part for part in reserved if part in self.path]
        if self.local and os.fsencode(self.path).decode(errors="replace") != self.path:
            found.append("a byte that is not UTF-8")
        if found:
            raise UserError(
                f"Checkpoints cannot be kept at {self}, since its path has {found[0]} in it. "
                "Choose another folder, or rename this one."
            )

    def check_free(self, names: Mapping[str, str]) -> None:
        """Raises if a new run would overwrite a file here. Other files may share the folder."""
        if self.local and os.path.isfile(self.path):
            raise UserError(f"{self} is a file. Choose a folder for the run.")
        for name in (CONFIG, FACTS, CHECKPOINTS, METRICS, EVENTS, REPORT, SCORES, OUTPUTS, *names):
            if self.has(name):
                raise UserError(f"{self} is not a run, but has a {name}. Choose another folder.")

    def write_settings(self, settings: Mapping[str, Any]) -> None:
        versioned = {"format_version": FORMAT_VERSION, **settings}
        self.write(CONFIG, yaml.safe_dump(versioned, sort_keys=False, allow_unicode=True))

    def begin(
        self, settings: Mapping[str, Any], files: Mapping[str, str], facts: Mapping[str, Any]
    ) -> None:
        """Starts a run. `run.json` goes first, since it marks a half-written folder as ours."""
        if self.has_saved:
            raise UserError(f"Another trainer has just made a run in {self}. Choose another --out.")
        self.write_json(FACTS, {**facts, "saved": False})
        self.write_settings(settings)
        for name, content in files.items():
            self.write(name, content)

    @property
    def facts(self) -> dict[str, Any]:
        """What `run.json` holds, or nothing if it is missing, damaged or another program's."""
        try:
            facts = self.read_json(FACTS, {})
        except DamagedFileError:
            return {}
        return facts if isinstance(facts, dict) and "fingerprints" in facts else {}

    def update_facts(self, **changes: Any) -> None:
        self.write_json(FACTS, self.facts | changes)

    @property
    def has_saved(self) -> bool:
        """Whether the run ever saved. If so, having no checkpoint means that they were lost."""
        return bool(self.facts.get("saved"))

    def note_checkpoint(self) -> None:
        if not self.has_saved:
            self.update_facts(saved=True)
