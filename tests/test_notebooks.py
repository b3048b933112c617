import importlib.metadata
import importlib.util
import subprocess
from types import SimpleNamespace

import nbclient
import nbformat
import pytest

from tests.tiny import ROOT

NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))


@pytest.mark.notebook
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_runs_from_top_to_bottom(path, tmp_path, monkeypatch):
    monkeypatch.setenv("SHORT", "1")
    notebook = nbformat.read(path, as_version=4)
    nbclient.execute(notebook, cwd=tmp_path, timeout=600)
    last = [cell for cell in notebook.cells if cell.cell_type == "code"][-1]
    assert [output for output in last.outputs if output.get("name") != "stderr"]


@pytest.mark.parametrize(
    ("installed", "requirement"),
    [
        ({"jax": "0.7.2", "jax-cuda12-plugin": "0.7.2"}, "jax[cuda12]"),
        ({"jax": "0.9.0", "jax_cuda13_plugin": "0.9.0"}, "jax[cuda13]"),
        ({"jax": "0.7.2", "libtpu": "0.0.21"}, "jax[tpu]"),
        ({"jax": "0.7.2"}, "jax[]"),
        ({"jax": "0.11.1", "jax-cuda13-plugin": "0.11.1"}, "jax==0.11.1"),
        ({}, "jax[]"),
    ],
)
def test_the_install_cell_keeps_a_new_jax_and_upgrades_an_old_one_with_its_plugin(
    installed, requirement, monkeypatch
):
    cells = [nbformat.read(path, as_version=4).cells[1].source for path in NOTEBOOKS]
    packages = [SimpleNamespace(name=name, version=version) for name, version in installed.items()]
    commands = []
    with monkeypatch.context() as patch:
        patch.setattr(importlib.util, "find_spec", lambda name: None)
        patch.setattr(importlib.metadata, "distributions", lambda: packages)
        patch.setattr(subprocess, "run", lambda command, check: commands.append(command[-2:]))
        for cell in cells:
            exec(cell, {"input": lambda prompt: "a clone"})
    assert commands == [["a clone", requirement]] * 6
