"""Each page's commands and snippets, as written, but on tiny files and models and for few steps."""

import ast
import contextlib
import io
import re
import runpy
import shlex
import shutil
import sys

import pytest

import transformer_jax as tj
from tests import tiny
from tests.manual import expected, samples
from tests.parity.compare import FIXTURES, MEDIA
from tests.test_docs import PAGES
from transformer_jax import cli
from transformer_jax.pretrained.family import FAMILIES

STAND_INS = {
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": FIXTURES / "distilbert-classes",
    "distilbert/distilbert-base-uncased": FIXTURES / "distilbert-words",
    "google-bert/bert-base-uncased": FIXTURES / "bert-words",
    "google-t5/t5-small": FIXTURES / "t5",
    "facebook/bart-large-cnn": FIXTURES / "bart",
    "HuggingFaceTB/SmolLM2-135M-Instruct": FIXTURES / "llama-3",
    "facebook/esm2_t6_8M_UR50D": FIXTURES / "esm-words",
    "google/vit-base-patch16-224": MEDIA / "vit",
    "microsoft/swin-tiny-patch4-window7-224": MEDIA / "swin",
    "facebook/detr-resnet-50": MEDIA / "detr",
    "openai/whisper-tiny": MEDIA / "whisper",
}
FOR_ACCELERATORS = ("gpt2-124m", "llama-1b", "llama-7b")
BLOCK = re.compile(r"```(sh|python)\n(.*?)```", re.S)
COMMAND = re.compile(
    r"(?m)(transformer-jax|-m transformer_jax|python own_task.py) ([a-z]+ .*?)( > \S+)?$"
)
RUNNING = [
    page for page in PAGES if COMMAND.search(text := page.read_text("utf-8")) or "```python" in text
]


@pytest.fixture
def workshop(tmp_path, monkeypatch, translation_run):
    def train(config, out, overrides, real=tj.train, **options):
        small = (
            {} if tj.load_config(config, overrides).model.pretrained else tiny.settings_for(config)
        )
        shape = {key: small[key] for key in small if key.startswith(("model", "decode"))}
        short = {"train.steps": expected.STEPS, "train.batch_tokens": 256}
        kept = {key: value for key, value in overrides.items() if key not in short}
        return real(config, out, {**kept, **shape, **short}, **options)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tj, "train", train)
    monkeypatch.setattr(
        "transformer_jax.data.io.hub.fetch", lambda name, *_, **__: str(STAND_INS[name])
    )
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(expected.TYPED.encode())))
    samples.write_all()
    yield translation_run
    FAMILIES.pop("aquila", None)


def run_command(program, line, capsys):
    """What needs an accelerator or a bucket is planned, which checks its preset and settings."""
    words = shlex.split(line.replace('"', "") if program.startswith("-m") else line)
    if words[1] in FOR_ACCELERATORS or "gs://" in line:
        settings = [word for word in words if "=" in word and "gs://" not in word]
        words = ["plan", words[1], "--devices", "64", *settings, "model.layers=1"]
    capsys.readouterr()
    with pytest.raises(SystemExit) as stop, contextlib.ExitStack() as undo:
        if program.startswith("python"):
            undo.callback(setattr, sys, "argv", sys.argv)
            sys.argv = ["own_task.py", *words]
            runpy.run_path("own_task.py")
        cli.main(words)
    assert stop.value.code == 0, line
    expected.check(words, capsys.readouterr().out)


def run_snippet(code, variables):
    """Yields the value of each expression, and checks each shape that a comment gives."""
    lines = code.splitlines()
    for statement in ast.parse(code).body:
        if isinstance(statement, ast.Expr):
            yield eval(ast.unparse(statement), variables)
        else:
            exec(ast.unparse(statement), variables)
        if shape := re.search(r"^(\w+) = .*# (\[[\d, ]+\])$", lines[statement.lineno - 1]):
            assert str(list(variables[shape[1]].shape)) == shape[2], shape[0]


@pytest.mark.manual
@pytest.mark.parametrize("page", RUNNING, ids=lambda page: page.stem)
def test_a_pages_commands_and_snippets_give_what_they_should(page, workshop, capsys):
    if page.stem == "attention":
        shutil.copytree(workshop, "runs/persian")
    variables, values = {"article": "we go"}, []
    for language, code in BLOCK.findall(page.read_text("utf-8")):
        if language == "python" and not re.search(r"cli\.main\(\)|lm_eval\.", code):
            values += run_snippet(code, variables)
        for program, line, _ in COMMAND.findall(code.replace("\\\n", " ")):
            run_command(program, line, capsys)
    expected.check_snippets(page.stem, variables, values)
