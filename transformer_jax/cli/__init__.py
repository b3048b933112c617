"""The command line: arguments in, calls to the API, output out.

Each command imports what it needs, so that `--help` does not wait for JAX.
"""

import atexit
import errno
import functools
import gc
import io
import itertools
import json
import logging
import math
import os
import sys
from collections.abc import Callable
from typing import Annotated, Any, NoReturn

import typer

import transformer_jax as tj
from transformer_jax.cli.examples import EXAMPLES, next_command
from transformer_jax.cli.terminal import members, parse_settings, read_inputs, show, table
from transformer_jax.config import presets as preset_files
from transformer_jax.errors import UserError, printable
from transformer_jax.utils import garbage

app = typer.Typer(
    help="Train and run transformers in JAX.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

NEW_FILES = {"data.encoding": "utf-8"}
"""The encoding of the files that a run was trained on says nothing of later ones."""
LINE_BREAKS = str.maketrans({"\n": "\\n", "\r": "\\r"})
"""Escapes that keep an output on one line."""

ConfigName = Annotated[str, typer.Argument(metavar="CONFIG", help="A YAML file or a preset.")]
ModelName = Annotated[str, typer.Argument(metavar="MODEL", help="A run, a folder or a hub name.")]
ModelNames = Annotated[
    str,
    typer.Argument(metavar="MODEL", help="A run, a folder or a hub name. A,B is an ensemble."),
]
Pairs = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Settings.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Distributed = Annotated[bool, typer.Option("--distributed", help="Join a cluster of hosts.")]
RunFolder = Annotated[str, typer.Option(metavar="RUN", help="The run's folder.")]


def _command(function: Callable[..., None]) -> Callable[..., None]:
    """Registers a command, with its examples at the end of its help."""
    lines = (f"  transformer-jax {function.__name__} {x}" for x in EXAMPLES[function.__name__])
    return app.command(epilog="\b\nExamples:\n" + "\n".join(map(str.rstrip, lines)))(function)


def _show_version(wanted: bool) -> None:
    if wanted:
        import importlib.metadata

        print(f"transformer-jax {importlib.metadata.version('transformer-jax')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Print the version."),
    ] = False,
) -> None:
    """The options that come before a command."""


@_command
def train(
    config: ConfigName,
    out: RunFolder,
    settings: Pairs = None,
    distributed: Distributed = False,
) -> None:
    """Train a model, or resume the run that is in RUN."""
    tj.tune_process()
    _show_run(tj.train(config, out, parse_settings(settings), distributed=distributed), out)


@_command
def branch(
    checkpoint: Annotated[
        str, typer.Argument(metavar="CHECKPOINT", help="RUN/checkpoints/STEP, or RUN for its last.")
    ],
    out: RunFolder,
    settings: Pairs = None,
    cooldown: Annotated[bool, typer.Option(help="Let the learning rate fall to 0.")] = True,
    distributed: Distributed = False,
) -> None:
    """Go on from a checkpoint in a new run, and cool it down."""
    tj.tune_process()
    overrides = parse_settings(settings)
    _show_run(
        tj.branch(checkpoint, out, overrides, cooldown=cooldown, distributed=distributed), out
    )


@_command
def evaluate(
    model: ModelNames,
    settings: Pairs = None,
    as_json: AsJson = False,
    distributed: Distributed = False,
) -> None:
    """Score a model on data.test."""
    tj.tune_process()
    scores = tj.evaluate(members(model), parse_settings(settings), distributed=distributed)
    show(json.dumps(scores) if as_json else table(scores))


@_command
def harness(
    model: ModelNames,
    words: Annotated[list[str], typer.Argument(metavar="[KEY=VALUE]... -- ARGUMENTS...")],
) -> None:
    """Run lm-eval on a language model. What follows -- goes to lm-eval."""
    tj.tune_process()
    from transformer_jax.runs.harness import run_command

    settings = list(itertools.takewhile(lambda word: not word.startswith("-"), words))
    run_command(tj.load(members(model), parse_settings(settings)), words[len(settings) :])


@_command
def predict(
    model: ModelNames,
    settings: Pairs = None,
    text: Annotated[list[str] | None, typer.Option(help="One input.")] = None,
    files: Annotated[
        list[str] | None,
        typer.Option(
            "--input", metavar="FILE", help="Lines of text, or a picture, recording or table."
        ),
    ] = None,
    task: Annotated[str | None, typer.Option(metavar="NAME", help="The model's task.")] = None,
    as_json: AsJson = False,
    plot: Annotated[str | None, typer.Option(metavar="FILE", help="Draw the results.")] = None,
    distributed: Distributed = False,
) -> None:
    """Run a model on texts, on files, or on standard input."""
    tj.tune_process()
    overrides = NEW_FILES | parse_settings(settings) | ({"task": task} if task else {})
    predictor, texts = tj.load(members(model), overrides, distributed=distributed), text or []
    lines = read_inputs(predictor, files or [], stdin=not (text or files))

    def render(prompt: str, result: dict[str, Any] | None) -> str:
        if as_json:
            return json.dumps(result or {"text": ""}, ensure_ascii=False)
        return predictor.task.show(prompt, result) if result else ""

    typed = not (text or files) and sys.stdin.isatty()
    if (
        sys.stdout.isatty()
        and not (as_json or files or plot or distributed)
        and (typed or len(texts) == 1)
    ):
        for prompt in itertools.chain(texts, filter(str.strip, lines)):
            predictor.stream(prompt, lambda chunk: show(chunk, end=""))
            print()
        return
    if plot:
        lines = list(lines)
        results = iter(predictor.plot([*texts, *filter(str.strip, lines)], plot))
        answers: Any = ((line, next(results) if line.strip() else None) for line in lines)
    else:
        results, answers = iter(predictor.predict(texts)), predictor.predict_lines(lines)
    for prompt in texts:
        show(render(prompt, next(results)))
    escapes = LINE_BREAKS if predictor.task.one_line else {}
    for line, answer in answers:
        show(render(line, answer).translate(escapes))


@_command
def score(
    model: ModelNames,
    settings: Pairs = None,
    files: Annotated[
        list[str] | None,
        typer.Option(
            "--input", metavar="FILE", help="Lines: a text, or a source, a tab and its target."
        ),
    ] = None,
    as_json: AsJson = False,
    distributed: Distributed = False,
) -> None:
    """Print the log-probability and the number of tokens of each line."""
    tj.tune_process()
    predictor = tj.load(
        members(model), NEW_FILES | parse_settings(settings), distributed=distributed
    )
    for _, found in predictor.score_lines(read_inputs(predictor, files or [], stdin=not files)):
        result = found or {"logprob": None, "tokens": 0}
        if as_json:
            show(json.dumps(result, ensure_ascii=False))
        else:
            logprob = -math.inf if result["logprob"] is None else result["logprob"]
            show(f"{logprob:.4f}\t{result['tokens']}")


@_command
def chat(
    model: ModelNames,
    settings: Pairs = None,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="A system message.")] = None,
) -> None:
    """Talk with a model. Each line of standard input is a message."""
    tj.tune_process()
    predictor = tj.load(members(model), NEW_FILES | parse_settings(settings))
    conversation, escapes = predictor.chat(system), {} if sys.stdout.isatty() else LINE_BREAKS
    prompt = functools.partial(
        print, "> " * sys.stdin.isatty(), end="", file=sys.stderr, flush=True
    )
    prompt()
    for line in read_inputs(predictor, [], stdin=True):
        if line.strip():
            conversation(line, lambda piece: show(piece.translate(escapes), end=""))
        show("")
        prompt()


@_command
def serve(
    model: ModelNames,
    settings: Pairs = None,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, metavar="N")] = 8000,
) -> None:
    """Answer requests over HTTP, with OpenAI's API for a language model."""
    tj.tune_process()
    from transformer_jax.serving import server

    server.serve(
        tj.load(members(model), NEW_FILES | parse_settings(settings)), host=host, port=port
    )


@_command
def attention(
    model: ModelName,
    out: Annotated[str, typer.Option(metavar="FILE", help="A page (.html) or a picture (.png).")],
    settings: Pairs = None,
    text: Annotated[str | None, typer.Option(help="The input.")] = None,
    file: Annotated[
        str | None, typer.Option("--input", metavar="FILE", help="Or a file that holds it.")
    ] = None,
    layer: Annotated[int | None, typer.Option(help="From 0. By default, the last.")] = None,
    head: Annotated[int | None, typer.Option(help="From 0. By default, their mean.")] = None,
) -> None:
    """Show where a model attends on one input."""
    from transformer_jax.report import attention, pictures

    if (text is None) == (file is None):
        raise UserError("Give the input with either --text or --input.")
    pictures.check_suffix(out, attention.SUFFIXES)
    tj.tune_process()
    predictor = tj.load(model, NEW_FILES | parse_settings(settings))
    predictor.attention(predictor.input_at(file) if file else text).save(out, layer, head)
    show(out)


@_command
def report(
    runs: Annotated[list[str], typer.Argument(metavar="RUN...")],
    out: Annotated[str, typer.Option(metavar="FILE", help="The page (.html).")],
) -> None:
    """Compare runs: their curves, their scores, and the settings that differ."""
    tj.compare(runs, out)
    show(out)


@_command
def export(
    model: ModelName,
    out: Annotated[str, typer.Option(metavar="DIR", help="A new folder.")],
    settings: Pairs = None,
    adapter: Annotated[bool, typer.Option("--adapter", help="Only the LoRA, for peft.")] = False,
) -> None:
    """Write a model as a folder that transformers loads."""
    tj.tune_process()
    tj.export(model, out, parse_settings(settings), adapter=adapter)
    show(out)


@_command
def prepare(config: ConfigName, settings: Pairs = None) -> None:
    """Tokenise the training data into data.cache, ahead of time."""
    _stay_on_cpu()
    experiment = tj.prepare(config, parse_settings(settings))
    length = {} if experiment.config.train.minutes else {"steps": experiment.steps}
    show(table({"steps a pass": experiment.data.batches.per_epoch, **length}))


@_command
def plan(
    config: ConfigName,
    settings: Pairs = None,
    device: Annotated[
        str | None, typer.Option(metavar="NAME", help="Such as h100, t4 or v5e.")
    ] = None,
    devices: Annotated[int | None, typer.Option(min=1, help="By default, those here.")] = None,
    hlo: Annotated[
        str | None, typer.Option(metavar="FILE", help="Write the compiled step.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Print a config's parameters, memory, speed and sharding, without running it."""
    _stay_on_cpu()
    from transformer_jax.runs import planning

    result = planning.plan(
        config, parse_settings(settings), device=device, devices=devices, hlo=hlo
    )
    show(json.dumps(result) if as_json else planning.describe(result))


@_command
def presets(name: Annotated[str | None, typer.Argument(metavar="[NAME]")] = None) -> None:
    """List the presets, or print one to edit."""
    print(preset_files.text(name).rstrip() if name else table(preset_files.summaries()))


@_command
def demo(
    out: Annotated[str, typer.Option(metavar="DIR", help="Where its runs go.")] = "runs/demo",
) -> None:
    """Train a small translator and language model, without network."""
    from transformer_jax.demo import tour

    tj.tune_process()
    for paragraph in tour.run(out):
        show(paragraph, end="\n\n")


def _show_run(run: "tj.Run", out: str) -> None:
    show(table({**run.scores, "report": run.report}))
    logging.getLogger(__name__).info("Try it: transformer-jax %s", next_command(out))


def _stay_on_cpu() -> None:
    from transformer_jax.hardware import process

    process.use_only_cpu()
    tj.tune_process()


def main(arguments: list[str] | None = None) -> None:
    # Python would spend half a second searching JAX's modules for garbage, at the start and end.
    garbage.collect_seldom()
    atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # Results are data, whatever the locale.
    try:
        app(arguments, prog_name="transformer-jax")
    except UserError as error:
        _fail(str(error))
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        _fail(f"Could not write {error.filename or 'a file'}: {error.strerror}. Free some space.")


def _fail(message: str) -> NoReturn:
    print(f"Error: {printable(message)}", file=sys.stderr, flush=True)
    if "jax" in sys.modules and sys.modules["jax"].distributed.is_initialized():
        os._exit(2)  # An orderly exit would wait minutes for hosts that are still training.
    sys.exit(2)
