import nbclient
import nbformat
import pytest

from tests.tiny import ROOT


@pytest.mark.notebook
@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_runs_from_top_to_bottom(path, tmp_path, monkeypatch):
    monkeypatch.setenv("SHORT", "1")
    notebook = nbformat.read(path, as_version=4)
    nbclient.execute(notebook, cwd=tmp_path, timeout=600)
    last = [cell for cell in notebook.cells if cell.cell_type == "code"][-1]
    assert [output for output in last.outputs if output.get("name") != "stderr"]
