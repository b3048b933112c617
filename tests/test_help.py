"""What the command line says of itself."""

import shlex
import tomllib

import pytest
import typer

import transformer_jax as tj
from tests.tiny import ROOT
from transformer_jax import cli
from transformer_jax.cli.examples import EXAMPLES, next_command
from transformer_jax.errors import suggest


def printed(capsys, *arguments):
    with pytest.raises(SystemExit, match="0"):
        cli.main(list(arguments))
    return capsys.readouterr().out


def test_the_version_is_the_projects(capsys):
    version = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["version"]
    assert printed(capsys, "--version") == f"transformer-jax {version}\n"


@pytest.mark.parametrize("name", EXAMPLES)
def test_a_commands_help_has_examples_that_it_accepts(capsys, name):
    text, command = printed(capsys, name, "-h"), typer.main.get_command(cli.app).commands[name]
    for example in EXAMPLES[name]:
        assert f"transformer-jax {name} {example}".rstrip() in text
        words = shlex.split(example.partition(" > ")[0])
        settings = command.make_context(name, words).params.get("settings") or ()
        assert {pair.partition("=")[0] for pair in settings} <= set(tj.Config.names())


def test_the_command_that_follows_training_works(translation_run, tmp_path, capsys):
    (link := tmp_path / "my run; ls").symlink_to(translation_run.path)
    words = shlex.split(next_command(str(link)))
    assert printed(capsys, *words) == tj.load(translation_run)("YOUR TEXT") + "\n"


@pytest.mark.parametrize(
    ("wrong", "offered"),
    [
        ("model.widht", "model.width"),
        ("model.num_layers", "model.layers"),
        ("train.epoch", "train.epochs"),
        ("train.learning_rate", "optimizer.learning_rate"),
        ("trian.steps", "train.steps"),
        ("model.foo", None),
        ("optimizer.lr", None),
        ("train.speed_up", None),
    ],
)
def test_a_setting_is_offered_only_if_it_is_close(wrong, offered):
    with pytest.raises(tj.UserError, match=f"Did you mean {offered}" if offered else "Choose from"):
        tj.load_config("translation", {wrong: 1})


def test_a_name_like_no_setting_gets_the_sections_and_not_every_setting():
    assert "data.*, decode.*, mesh.*, model.*" in suggest("xyzzy", tj.Config.names())
