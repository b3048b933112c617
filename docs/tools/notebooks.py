"""Keeps the notebooks in step with the code, and makes pages of them.

python docs/tools/notebooks.py pages FOLDER      copies the install cell into each; writes its page
python docs/tools/notebooks.py run DATA [N ...]  runs them, and stores their outputs
"""

import shutil
import sys
import tempfile
from pathlib import Path

import nbclient
import nbformat
from nbconvert import MarkdownExporter

TOOLS = Path(__file__).parent
NOTEBOOKS = sorted(TOOLS.parent.parent.glob("notebooks/*.ipynb"))
INSTALL_CELL = (TOOLS / "install_cell.py").read_text("utf-8").rstrip()


def write_page(path: Path, folder: Path) -> None:
    notebook = nbformat.read(path, as_version=4)
    if notebook.cells[1].source != INSTALL_CELL:
        notebook.cells[1].source = INSTALL_CELL
        nbformat.write(notebook, path)
    link = f"[Download this notebook]({path.name}) to run it and to do its exercises."
    notebook.cells[1] = nbformat.v4.new_markdown_cell(link)
    resources = {"output_files_dir": "pictures", "unique_key": path.stem}
    page, resources = MarkdownExporter().from_notebook_node(notebook, resources)
    (folder / "pictures").mkdir(parents=True, exist_ok=True)
    for name, picture in resources["outputs"].items():
        (folder / name).write_bytes(picture)
    (folder / f"{path.stem}.md").write_text(page, "utf-8")
    shutil.copy(path, folder)


def store_outputs(path: Path, data: Path) -> None:
    """Multi30k and tiny Shakespeare stand in for a learner's files. Progress is not stored."""
    notebook = nbformat.read(path, as_version=4)
    sides = ((data / f"multi30k/train.{x}").read_text("utf-8").split("\n") for x in ("en", "de"))
    pairs = (f"{a}\t{b}\n" for a, b in zip(*sides, strict=True) if a and "\t" not in a + b)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "pairs.tsv").write_text("".join(pairs), "utf-8")
        shutil.copy(data / "tinyshakespeare/input.txt", Path(folder, "text.txt"))
        nbclient.execute(notebook, cwd=folder, timeout=None, record_timing=False)
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs = [output for output in cell.outputs if output.get("name") != "stderr"]
    notebook.metadata.pop("widgets", None)
    path.write_text(nbformat.writes(notebook).replace(f"{folder}/", "") + "\n", "utf-8")


if __name__ == "__main__":
    command, folder, *numbers = sys.argv[1:]
    for path in NOTEBOOKS:
        if not numbers or path.name.partition("-")[0] in numbers:
            {"pages": write_page, "run": store_outputs}[command](path, Path(folder))
