import io
import json
from pathlib import Path

import jax
import pytest

import transformer_jax as tj
from tests import tiny
from tests.parity.compare import FIXTURES
from transformer_jax import cli


@pytest.fixture
def command(capsys):
    def run(*arguments, status=0):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            cli.main(list(map(str, arguments)))
        out, err = capsys.readouterr()
        assert stop.value.code == status, err
        return out if status == 0 else err

    return run


def test_train_py_trains_and_prints_only_results(tmp_path, pairs_file, translation_run):
    arguments = tiny.arguments("translation", tmp_path, pairs_file)[1:]
    out, log = tiny.finish(tiny.start("train.py", *arguments))
    assert out.splitlines()[-1].split() == ["report", f"{tmp_path}/report.html"]
    assert "tokens/s" in log
    assert "tokens/s" not in out
    assert tiny.losses(tmp_path) == tiny.losses(translation_run)


def test_a_second_command_takes_its_step_from_the_compilation_cache(tmp_path, documents_file):
    env = {"TRANSFORMER_JAX_CACHE": str(tmp_path), "JAX_LOG_COMPILES": "1"}
    # By default only slow compilations are cached, so this one goes without the suite's fast flags.
    env |= {"XLA_FLAGS": "--xla_backend_optimization_level=0", **tiny.DEFAULT_COMPILATION_CACHE}
    hits = []
    for name in ("first", "second"):
        arguments = tiny.arguments("language-model", tmp_path / name, documents_file)
        _, log = tiny.finish(tiny.start("-m", "transformer_jax", *arguments, env=env))
        hits.append("cache hit for 'jit__train_step'" in log)
    assert hits == [False, True]


def test_evaluate_prints_one_object(command, translation_run, pairs_file):
    scores = json.loads(
        command("evaluate", translation_run.path, f"data.test={pairs_file}", "--json")
    )
    assert scores["examples"] == 300
    assert {"loss", "perplexity", "tokens", "bleu", "chrf", "signature"} < set(scores)


def test_each_input_line_gives_one_output_line(command, translation_run, tmp_path, monkeypatch):
    content = "\ufeffA dog.\r\n\r\nThe\u2028cat.\n".encode()
    (tmp_path / "in.txt").write_bytes(content)
    expected = "\n".join(tj.load(translation_run)(["A dog.", "", "The\u2028cat."])) + "\n"
    assert command("predict", translation_run.path, "--input", tmp_path / "in.txt") == expected
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(content)))
    assert command("predict", translation_run.path) == expected


def test_a_text_is_one_input_and_json_has_the_continuation_alone(command, language_run):
    arguments = "predict", language_run.path, "--text", "A dog\nsees", "decode.temperature=0"
    (result,) = map(json.loads, command(*arguments, "--json").splitlines())
    assert command(*arguments) == f"A dog\nsees{result['text']}\n"


def test_a_language_models_line_breaks_stay_on_one_line(command, language_run, tmp_path):
    (tmp_path / "in.txt").write_bytes(b"A\rdog\n\n")
    lines = command("predict", language_run.path, "--input", tmp_path / "in.txt").split("\n")
    assert lines[0].startswith("A\\rdog")
    assert lines[1:] == ["", ""]


def test_presets_are_listed_and_printed(command):
    assert "transformer-base" in command("presets")
    assert (
        command("presets", "shakespeare") == Path(tiny.ROOT, "configs/shakespeare.yaml").read_text()
    )


def test_prepare_fills_the_cache_and_plan_prints_json(command, pairs_file, tmp_path):
    command("prepare", "translation", f"data.train={pairs_file}", f"data.cache={tmp_path}")
    assert list(tmp_path.rglob("*.tokens"))
    assert json.loads(command("plan", "gpt2-124m", "--devices", 8, "--json"))["mesh"]["data"] == 8


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model.widht": 1}, "model.width"),
        ({"data.train": "/no/such.tsv"}, "/no/such.tsv"),
        ({"data.train": "null"}, "data.train=FILE"),
        ({"data.valid": "/no/such.tsv"}, "/no/such.tsv"),
        ({"data.test": "/no/such.tsv"}, "/no/such.tsv"),
        ({"model.width": 2**20}, "GB on each device"),
        ({"model.context": 1}, "longer than model.context"),
        ({"precision": "int8"}, "for predict and evaluate"),
        ({"mesh.data": 2}, "does not divide"),
        ({"compute.attention": "cudnn"}, "NVIDIA GPU"),
    ],
)
def test_a_mistake_exits_2_before_any_compilation(
    command, tmp_path, pairs_file, caplog, settings, message
):
    with jax.log_compiles():
        error = command(
            *tiny.arguments("translation", tmp_path / "run", pairs_file, settings), status=2
        )
    assert message in error.splitlines()[-1]
    assert "Compiling" not in caplog.text
    assert not (tmp_path / "run").exists()


def test_a_trained_models_shape_cannot_be_overridden(command, translation_run):
    assert "model.width cannot" in command(
        "predict", translation_run.path, "model.width=8", status=2
    )


HOST_PROGRAM = """
import csv, logging, random, signal, sys
import transformer_jax.cli
assert "jax" not in sys.modules
import jax
from jax._src import xla_bridge
settings = list(jax.config.values)

def host():
    loggers = [logging.getLogger(name) for name in ("", "transformer_jax", "absl", "asyncio")]
    return {key: jax.config.values[key] for key in settings} | {
        "csv": csv.field_size_limit(),
        "random": random.getstate(),
        "hooks": (sys.unraisablehook, sys.excepthook, signal.getsignal(signal.SIGTERM)),
        "loggers": [(x.handlers[:], x.filters[:], x.propagate) for x in loggers],
    }

def report():
    print(xla_bridge.backends_are_initialized(), [k for k, v in host().items() if v != before[k]])

before = host()
from transformer_jax import *
report()
run, data, out = sys.argv[1:]
prepare("translation", {"data.train": data})
report()
load(run)("A dog.")
train(run + "/config.yaml", out, {"train.steps": 1})
report()
"""


def test_the_library_leaves_its_host_alone_and_prepare_starts_no_device(
    translation_run, pairs_file, tmp_path
):
    out, _ = tiny.finish(tiny.start("-c", HOST_PROGRAM, translation_run.path, pairs_file, tmp_path))
    assert out.splitlines() == ["False []", "False []", "True []"]


@pytest.mark.parametrize("name", ["plan", "prepare"])
def test_plan_and_prepare_pin_jax_to_the_cpu(command, name):
    jax.config.update("jax_platforms", "not pinned")
    try:
        command(name, "no-such-preset", status=2)
        assert jax.config.jax_platforms == "cpu"
    finally:
        jax.config.update("jax_platforms", "cpu")


def test_escapes_reach_a_terminal_as_text_and_a_pipe_as_they_are(command, monkeypatch):
    monkeypatch.setattr(tj, "evaluate", lambda *_, **__: {"f1 of \x1b[2J\x9b": 1})
    assert command("evaluate", "run") == "f1 of \x1b[2J\x9b  1\n"
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    assert command("evaluate", "run") == "f1 of \\x1b[2J\\x9b  1\n"


def test_escapes_in_an_error_are_text(command):
    assert "Error: \\x1b]0;title\\x07 is" in command("presets", "\x1b]0;title\x07", status=2)


NO_SOCKETS = """
import sys
def refuse(event, args):
    if event in ("socket.connect", "socket.getaddrinfo", "socket.sendto"):
        print(event, args)
        raise RuntimeError(event)
sys.addaudithook(refuse)
from transformer_jax.demo import tour
# After ten steps no translation ends, so scoring hundreds of them would take half a minute.
tour.TRAINING_PAIRS, tour.TEST_PAIRS = 160, 8
print(*tour.run(sys.argv[1], steps=10), sep="\\n")
"""


def test_the_demo_runs_and_contacts_nothing(tmp_path):
    out, _ = tiny.finish(tiny.start("-c", NO_SOCKETS, tmp_path))
    assert "socket" not in out
    assert "unseen synthetic sentences" in out
    assert all(
        f"{tmp_path}/{name}/report.html" in out for name in ("translation", "language-model")
    )


def test_a_classifier_prints_labels_and_draws_its_chart(command, tmp_path):
    (tmp_path / "in.txt").write_text("we go\n\nno\n")
    arguments = "--input", tmp_path / "in.txt", "--plot", tmp_path / "chart.png", "--json"
    lines = command("predict", FIXTURES / "distilbert-classes", *arguments).splitlines()
    assert [list(json.loads(line)) for line in lines] == [
        ["label", "score"],
        ["text"],
        ["label", "score"],
    ]
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


def test_a_terminal_gets_the_same_text_as_a_pipe(command, monkeypatch, tmp_path):
    command("export", FIXTURES / "gpt2", "--out", tmp_path)
    arguments = "predict", tmp_path, "--text", "we go", "decode.max_new_tokens=70"
    piped = command(*arguments)
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    monkeypatch.setattr(tj.Predictor, "predict", None)
    assert command(*arguments) == piped
