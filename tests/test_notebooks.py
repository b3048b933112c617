import importlib.metadata
import importlib.util
import re
import subprocess
from types import SimpleNamespace

import nbclient
import nbformat
import numpy as np
import pytest

from tests.tiny import ROOT
from transformer_jax.demo import course
from transformer_jax.demo.grammar import sentence_pairs

NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))
INSTALL_CELL = (ROOT / "docs/tools/install_cell.py").read_text("utf-8").rstrip()
SHORTER = {
    "2": {"STEPS = 500": "STEPS = 20"},
    "3": {'"train.minutes": 3': '"train.steps": 60, "model.layers": 1, "model.width": 32'},
    "4": {"= 1000, ": "= 20, "},
    "5": {'"train.steps": 25': '"train.steps": 2'},
    "7": {'"train.steps": 16': '"train.steps": 2'},
}
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def printed(notebook):
    return "".join(out.get("text", "") for cell in code_cells(notebook) for out in cell.outputs)


@pytest.mark.notebook
@each_notebook
def test_a_notebook_runs_and_its_solutions_pass_their_checks(path, tmp_path):
    pairs = sentence_pairs(400)
    (tmp_path / "pairs.tsv").write_text("".join(f"{a}\t{b}\n" for a, b in pairs), "utf-8")
    (tmp_path / "text.txt").write_text("".join(f"{a}\n" for a, _ in pairs), "utf-8")
    notebook = nbformat.read(path, as_version=4)
    for index, cell in enumerate(notebook.cells):
        if "exercise" in cell.metadata.get("tags", ()):
            cell.source = re.search(r"```python\n(.*)```", notebook.cells[index + 2].source, re.S)[
                1
            ]
    for long, short in SHORTER.get(path.name[0], {}).items():
        (cell,) = (cell for cell in code_cells(notebook) if long in cell.source)
        cell.source = cell.source.replace(long, short)
    nbclient.execute(notebook, cwd=tmp_path, timeout=600)
    assert "✓" in printed(notebook)
    assert course.UNSOLVED not in printed(notebook)


@each_notebook
def test_a_notebook_is_stored_with_its_outputs_and_the_one_install_cell(path):
    notebook = nbformat.read(path, as_version=4)
    assert notebook.cells[1].source == INSTALL_CELL
    assert all(cell.execution_count for cell in code_cells(notebook))
    assert course.UNSOLVED in printed(notebook)
    assert '"image/png"' in path.read_text("utf-8")


def test_a_check_refuses_a_wrong_value_or_shape_and_waits_for_an_open_exercise(capsys):
    for wrong in ([1.0, 2.1], [[1.0, 2.0]], [1.0, np.nan]):
        with pytest.raises(AssertionError):
            course.check(wrong, [1.0, 2.0])
    course.check(None, 1)
    assert capsys.readouterr().out == "Not solved yet.\n"


def install(address, installed, monkeypatch):
    """The ends of the commands that the install cell runs where the package is missing."""
    packages = [SimpleNamespace(name=name, version=version) for name, version in installed.items()]
    commands = []
    with monkeypatch.context() as patch:
        patch.setattr(importlib.util, "find_spec", lambda name: None)
        patch.setattr(importlib.metadata, "distributions", lambda: packages)
        patch.setattr(subprocess, "run", lambda command, check: commands.append(command[-2:]))
        exec(re.sub(r'(?m)^ADDRESS = ".*?"', f'ADDRESS = "{address}"', INSTALL_CELL), {})
    return commands


def test_the_install_cell_says_what_to_do_without_an_address(monkeypatch):
    with pytest.raises(SystemExit, match=r"Set ADDRESS .*`pip wheel"):
        install("", {}, monkeypatch)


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
    assert install("a clone", installed, monkeypatch) == [["a clone", requirement]]
