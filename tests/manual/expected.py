"""What the manual's commands must print and write, given the files of `samples.py`.

The models have barely trained, so the checks are of counts, forms, and figures that must agree.
"""

import csv
import json
import math
import re
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
import pytest
import yaml
from PIL import Image

import transformer_jax as tj
from tests import tiny
from transformer_jax.pretrained.family import FAMILIES
from transformer_jax.utils.settings import flatten, read_count

STEPS = 2
REPLACED = ("train.steps", "train.epochs", "train.tokens", "train.minutes", "model.pretrained")
"""The settings of a command that the tests replace."""
TYPED = "we go"
"""What a command reads from standard input."""
SCORE, PICTURE = r"(0\.\d{4}|1\.0000)", r".*/photos/{n}\.png"
EVALUATIONS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": (4, "accuracy"),
    "runs/birds": (4, "map"),
    "runs/calls": (4, "wer"),
    "runs/ende": (300, "bleu"),
    "runs/etth1": (2880 - 96 + 1, "mse"),  # windows: the test rows, less the horizon
    "runs/many": (300, "bleu"),
    "runs/multi30k": (300, "bleu"),
    "runs/notes": (1, "perplexity"),
    "runs/polite": (1, "accuracy"),
    "runs/sales": (2880 - 28 + 1, "mse"),
    "runs/shop": (30, "ndcg_10"),
    "runs/sst2": (300, "accuracy"),
    "runs/structure": (1, "accuracy"),
    "runs/topics": (15, "accuracy"),
}
"""For each run that a page evaluates, the number of examples and the task's main score."""
PREDICTIONS = {
    "runs/deen": r".*",
    "runs/ende": r".+",
    "runs/many": r".*",
    "runs/ende,runs/ende2": r".+",
    "runs/shop": r"1?\d(\t1?\d){{9}}",
    "runs/topics": r"((any|cat|dog) ?)*",
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": r"(POSI|NEGA)TIVE\t{score}",
    "facebook/detr-resnet-50": r'{{"file": "{picture}", "objects": \[{{"label": .*"box": .*\]}}',
    "facebook/esm2_t6_8M_UR50D": r"MQIFVKTLTG[A-Z]TITLEVEPS",
    "google/vit-base-patch16-224": r"{picture}\t(red|green|blue)\t{score}",
    "openai/whisper-tiny": (
        r'{{"file": ".*/talk\.flac", "text": ".+", "logprob": -[\d.]+, "language": "en"}}'
    ),
    "embedding": r'{{"id": "0", "embedding": \[[-\d.e, ]+\]}}',
    "contacts": r"\d+-\d+( \d+-\d+)*",
}
"""For each model, or each `--task`, a pattern for every line that `predict` prints."""


class Command:
    def __init__(self, words):
        self.name, self.subject, self.words = words[0], words[1], words
        self.settings = dict(word.split("=", 1) for word in words if re.match(r"[a-z_.]+=", word))

    def option(self, name):
        return self.words[self.words.index(name) + 1] if name in self.words else None


def check(words, printed):
    command = Command(words)
    CHECKS[command.name](command, printed)
    if plot := command.option("--plot"):
        _check_picture(plot)


def _table(printed):
    return dict(
        re.split(r"  +", line, maxsplit=1) for line in printed.split("\n\n")[0].splitlines()
    )


def _scores(printed):
    table = _table(printed)
    texts = ("report", "signature", "language")
    scores = {k: float(v) for k, v in table.items() if not k.startswith(texts)}
    assert all(map(math.isfinite, scores.values()))
    assert scores["loss"] > 0
    if "perplexity" in scores:
        assert scores["perplexity"] == pytest.approx(math.exp(scores["loss"]), rel=1e-3)
    return scores


def _check_picture(path):
    with Image.open(path) as picture:
        assert picture.format == "PNG"
        assert np.ptp(np.asarray(picture.convert("L"))) > 100, "The picture is blank."


def _train(command, printed):
    run, scores = Path(command.option("--out")).resolve(), _scores(printed)
    saved = json.loads((run / "scores.json").read_text())
    assert scores == pytest.approx({name: saved[name] for name in scores}, abs=1e-4)
    assert scores["step"] == tiny.latest_step(run) == STEPS
    assert scores["loss"] == pytest.approx(tiny.rows(run)[-1]["valid_loss"], abs=1e-4)
    assert Path(_table(printed)["report"]).samefile(run / "report.html")
    config = flatten(yaml.safe_load((run / "config.yaml").read_text()))
    for key, value in command.settings.items():
        stored = config[key if key in config else f"{key}.train"]  # short for a corpus's
        if key not in REPLACED and read_count(value) != stored:
            assert all(part.rstrip("/") in json.dumps(stored) for part in value.split(",")), key


def _branch(command, printed):
    parent, rows = tiny.rows(command.subject)[-1], tiny.rows(command.option("--out"))
    assert _scores(printed)["step"] == rows[-1]["step"] == parent["step"] + 1
    assert rows[-1]["valid_loss"] < parent["valid_loss"]


def _report(command, printed):
    out = command.option("--out")
    assert printed == f"{out}\n"
    assert f"Paired bootstrap against {Path(command.subject).name}" in Path(out).read_text("utf-8")


def _evaluate(command, printed):
    (examples, main_score), scores = EVALUATIONS[command.subject], _scores(printed)
    assert scores["examples"] == examples
    assert scores[main_score] >= 0


def _predict(command, printed):
    if command.subject == "runs/sales":
        return _check_forecast(printed)
    if command.subject == "runs/notes":  # A continuation may have line breaks.
        assert re.fullmatch(rf"{re.escape(command.option('--text'))}.+\n", printed, re.S)
        return None
    path, lines = Path(command.option("--input") or "--text"), printed.split("\n")[:-1]
    if path.is_dir():
        assert len(lines) == len(list(path.iterdir()))
    else:
        is_text = path.suffix in (".txt", ".en", ".de")
        assert len(lines) == (len(path.read_text("utf-8").splitlines()) if is_text else 1)
    pattern = PREDICTIONS[command.option("--task") or command.subject]
    for n, line in enumerate(lines):
        assert re.fullmatch(pattern.format(score=SCORE, picture=PICTURE.format(n=n)), line)
        assert "--json" not in command.words or json.loads(line)
    return None


def _score(command, printed):
    results = list(map(json.loads, printed.splitlines()))
    scores = tj.evaluate(command.subject, {"data.test": command.option("--input")})
    assert len(results) == scores["examples"]
    assert sum(result["tokens"] for result in results) == scores["tokens"]
    loss = -sum(result["logprob"] for result in results) / scores["tokens"]
    assert loss == pytest.approx(scores["loss"], abs=1e-3)


def _chat(command, printed):
    messages = [
        {"role": "system", "content": command.option("--system")},
        {"role": "user", "content": TYPED},
    ]
    reply = tj.load(command.subject, command.settings)(messages)
    assert printed == reply.replace("\n", "\\n") + "\n"


def _check_forecast(printed):
    header, *rows = csv.reader(printed.splitlines())
    assert header == ["date", "series", "q10", "q25", "q50", "q75", "q90"]
    last = datetime.fromisoformat(Path("sales.csv").read_text().splitlines()[-1].split(",")[0])
    hours = [[str(last + timedelta(hours=n)), "sales"] for n in range(1, 29)]
    assert [row[:2] for row in rows] == hours
    assert (np.diff(np.array([row[2:] for row in rows], float)) >= 0).all()


def _attention(command, printed):
    out = command.option("--out")
    assert printed == f"{out}\n"
    if out.endswith(".png"):
        _check_picture(out)
    else:
        labels = json.loads(re.search(r'"labels": (\[.*?\])', Path(out).read_text("utf-8"))[1])
        assert command.option("--text").replace(" ", "") in "".join(labels).replace("␣", "")


def _export(command, printed):
    out = command.option("--out")
    assert printed == f"{out}\n"
    if "--adapter" in command.words:
        exported, original = (tj.load(x).score("we go") for x in (out, command.subject))
        assert Path(out, "adapter_model.safetensors").is_file()
        assert exported == pytest.approx(original, abs=1e-3)
        return
    (exported,), (original,) = (tj.load(x).predict(["we go"]) for x in (out, command.subject))
    assert exported["label"] == original["label"]
    assert exported["score"] == pytest.approx(original["score"], abs=1e-5)


def _plan(command, printed):
    table = _table(printed)
    axes = {f"mesh.{axis}": int(n) for axis, n in re.findall(r"(\w+) (\d+)[,)]", table["devices"])}
    devices = int(table["devices"].split()[0])
    assert devices == math.prod(axes.values()) == int(command.option("--devices"))
    assert all(
        axes[key] == int(n) for key, n in command.settings.items() if key.startswith("mesh.")
    )
    assert f"train.accumulate={command.settings.get('train.accumulate', '')}" in table["a step"]
    total, available = re.search(r"total ([\d.]+), of ([\d.]+)", table["GB a device"]).groups()
    assert 0 < float(total) < float(available)


CHECKS = {
    "train": _train,
    "branch": _branch,
    "report": _report,
    "evaluate": _evaluate,
    "predict": _predict,
    "score": _score,
    "chat": _chat,
    "attention": _attention,
    "export": _export,
    "plan": _plan,
}


def _check_generating(samples, repeated, pieces, scores, result, completed, chat, **others):
    assert repeated == samples[0] != samples[1]
    assert "".join(pieces) == re.split("[ae]", repeated)[0]
    assert [score["logprob"] < 0 < score["tokens"] for score in scores] == [True] * 2
    assert len(result["alternatives"]) == 3
    assert result["alternatives"][0] == {key: result[key] for key in ("text", "logprob")}
    assert completed[0].startswith("Der")
    assert completed[1].startswith("Eine")
    assert [x["content"] for x in chat.messages[2::2]] == [others["reply"], others["next_reply"]]
    assert others["drafted"] == others["translator"]("A dog runs.", beams=1)


def check_snippets(page, variables, values):
    """`values` has the results of a page's bare expressions, as a notebook would show them."""
    if page == "README":
        (translations,) = values
        assert translations == [tj.load("runs/ende", {"decode.beams": 4})("A dog runs.")]
        assert variables["run"].scores["step"] == STEPS
    elif page == "architecture":
        # All keys are equal, so a query attends evenly to itself and the positions before it.
        causal = np.tri(5) / np.arange(1, 6)[:, None]
        np.testing.assert_allclose(variables["weights"], [causal] * 2, atol=1e-6)
        np.testing.assert_allclose(variables["output"], np.ones((2, 5, 64)), atol=1e-6)
        assert all(variables[name].shape == (2, 5, 64) for name in "yz")
        assert all(np.isfinite(variables[name]).all() for name in "yz")
        assert (variables["tokens"].shape, list(variables["lengths"])) == ((1, 8), [8])
    elif page == "pretrained":
        assert [type(value) for value in values] == [str] * 3
    elif page == "api":
        assert variables["text"] == "A dog runs."
        assert "model.width" in variables["advice"]
        assert variables["losses"] == [row["loss"] for row in tiny.rows("runs/ende")]
    elif page == "generating":
        _check_generating(**variables)
    elif page == "extending":
        assert isinstance(FAMILIES["aquila"], variables["Aquila"])
        assert variables["model"](np.ones((1, 3), int)).shape == (1, 3, 100)
        (row,) = variables["run"].metrics
        assert row["embedding_norm"] > 0 < row["small_embeddings"]
        assert row["learning_rate"] == pytest.approx(3e-4)
    else:
        assert values in ([], [None]), "Say here what this page's snippets give."
