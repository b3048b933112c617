"""The presets that ship with the package: one commented YAML file each."""

from pathlib import Path

from transformer_jax.errors import UserError, suggest

_PACKAGE = Path(__file__).parent.parent
# A wheel carries the folder inside the package; a checkout has it at the top.
FOLDER = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


def summaries() -> dict[str, str]:
    """Each preset's name and first line."""
    files = sorted(FOLDER.glob("*.yaml"), key=lambda file: file.stem)
    return {file.stem: file.read_text("utf-8").partition("\n")[0].lstrip("# ") for file in files}


def text(name: str) -> str:
    if name not in (names := summaries()):
        raise UserError(f"{name} is neither a file nor a preset. {suggest(name, names)}")
    return (FOLDER / f"{name}.yaml").read_text("utf-8")
