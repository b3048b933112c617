"""The calls that the commands are made of."""

from collections.abc import Mapping, Sequence
from typing import Any

from transformer_jax.config.schema import Config, Overrides, Source, load_config
from transformer_jax.errors import UserError
from transformer_jax.hardware import devices, process
from transformer_jax.runs import branch as branching
from transformer_jax.runs import resume
from transformer_jax.runs import train as training_run
from transformer_jax.runs.experiment import Experiment, sized
from transformer_jax.runs.predictor import Predictor
from transformer_jax.runs.train import Run
from transformer_jax.tasks.base import Scores
from transformer_jax.training import cluster
from transformer_jax.training.additions import AddedLoss, Additions, OwnOptimizer
from transformer_jax.training.callbacks import Callback
from transformer_jax.training.run_folder import RunFolder
from transformer_jax.utils import garbage, logs


def tune_process() -> None:
    """Sets up the whole process as the command line does. Call it before JAX computes anything.

    Progress messages go to standard error, compiled programs are cached on disk, and JAX may take
    90% of a GPU's memory. Freed memory is kept for the next step, which makes a CPU faster, and
    Python looks for garbage less often. No other call changes settings of the process.

    Example:
        tj.tune_process()
    """
    process.keep_memory()
    garbage.collect_seldom()
    process.use_most_gpu_memory()
    process.keep_compilations()
    logs.show_messages()
    logs.hide_repeated_write_errors()
    _join_hosts(distributed=False)


def _join_hosts(distributed: bool) -> None:
    """Joins a cluster if asked, and adapts to one that the caller has joined already."""
    if distributed:
        cluster.join()
    index, count = process.host()
    if count > 1:
        process.drop_local_compilation_cache()
    if index > 0:
        logs.show_only_warnings()


@logs.root_logger_preserved()
def prepare(config: Source | Config, overrides: Overrides | None = None) -> Experiment:
    """Tokenises the data into `data.cache`, and returns the parts of a training loop.

    Example:
        settings = {"data.train": "notes/", "model.width": 32, "model.layers": 1, "train.steps": 2}
        experiment = tj.prepare("language-model", settings)
    """
    settings = load_config(config, overrides)
    _join_hosts(distributed=False)
    settings = settings.suited_to_data()
    if settings.provisional and process.host()[1] == 1:  # Asking JAX would start the accelerators.
        settings = sized(settings, *(devices.attached() or (devices.CPU, 1)))
    return Experiment(settings)


@logs.root_logger_preserved()
def train(
    config: Source | Config,
    out: Source,
    overrides: Overrides | None = None,
    *,
    distributed: bool = False,
    optimizer: OwnOptimizer | None = None,
    added_losses: Mapping[str, AddedLoss] | None = None,
    callbacks: Sequence[Callback] = (),
) -> Run:
    """Trains a model into the folder `out`, or resumes the run that is there.

    Args:
        out: The run's folder.
        optimizer: An Optax optimizer, or a function that makes one from the run's schedule, its
            `steps`, or both. It replaces the one that the settings describe.
        added_losses: Functions of the model, a batch and a random key, by name. Their results are
            added to the mean loss.
        callbacks: Functions that are given a `TrainingEvent` for each row of the metrics.

    Example:
        run = tj.train("translation", "runs/ende", {"data.train": "pairs.tsv"})
    """
    folder, additions = _checked(out, optimizer, added_losses, callbacks)
    request = resume.read_request(config, overrides or {}, folder)
    _join_hosts(distributed)
    return training_run.train(request, folder, additions, callbacks)


@logs.root_logger_preserved()
def branch(
    checkpoint: Source,
    out: Source,
    overrides: Overrides | None = None,
    *,
    cooldown: bool = True,
    distributed: bool = False,
    optimizer: OwnOptimizer | None = None,
    added_losses: Mapping[str, AddedLoss] | None = None,
    callbacks: Sequence[Callback] = (),
) -> Run:
    """Trains a new run that goes on from a checkpoint of another.

    It has the checkpoint's weights, optimizer state and place in the data.

    Args:
        checkpoint: `RUN/checkpoints/STEP`, or `RUN` for its latest.
        out: The new run's folder.
        cooldown: The learning rate falls linearly to 0, by default in a fifth as many steps again.
            Without it, the schedule stays.
        optimizer: As for `train`. It must be the one that the first run had.
        added_losses: As for `train`.
        callbacks: As for `train`.

    Example:
        endless = {"data.train": "notes/", "optimizer.schedule": "constant"}
        tj.train("language-model", "runs/notes", endless)
        cooled = tj.branch("runs/notes", "runs/cooled")
    """
    folder, additions = _checked(out, optimizer, added_losses, callbacks)
    _join_hosts(distributed)
    return branching.branch(checkpoint, folder, overrides or {}, cooldown, additions, callbacks)


def _checked(
    out: Source,
    optimizer: OwnOptimizer | None,
    added_losses: Mapping[str, AddedLoss] | None,
    callbacks: Sequence[Callback],
) -> tuple[RunFolder, Additions]:
    if not isinstance(callbacks, Sequence) or not all(map(callable, callbacks)):
        raise UserError("callbacks must be a list of functions.")
    folder = RunFolder(out)
    folder.check_path()
    return folder, Additions(optimizer, added_losses or {})


@logs.root_logger_preserved()
def load(
    model: Source | Sequence[Source],
    overrides: Overrides | None = None,
    *,
    distributed: bool = False,
) -> Predictor:
    """Loads a model onto all devices, and returns a `Predictor` that can be called on inputs.

    Args:
        model: A run, whose best weights are taken, its `RUN/checkpoints/STEP`, a Hugging Face
            folder, or a name on the hub. A list of models with one tokenizer is an ensemble.

    Example:
        translator = tj.load("runs/ende", {"decode.beams": 4})
        assistant = tj.load("HuggingFaceTB/SmolLM2-135M-Instruct")
    """
    _join_hosts(distributed)
    return Predictor.open(model, overrides or {})


@logs.root_logger_preserved()
def evaluate(
    model: Source | Sequence[Source],
    overrides: Overrides | None = None,
    *,
    distributed: bool = False,
) -> Scores:
    """Returns a model's scores by name, on `data.test` or else on the validation split.

    Args:
        model: As for `load`.

    Example:
        bleu = tj.evaluate("runs/ende", {"data.test": "test.en,test.de"})["bleu"]
    """
    return load(model, overrides, distributed=distributed).evaluate()


def export(
    model: Source, out: Source, overrides: Overrides | None = None, *, adapter: bool = False
) -> None:
    """Writes a model in the format that transformers loads.

    Args:
        model: As for `load`, but no ensemble.
        out: A new folder.

    Example:
        tj.export("google-t5/t5-small", "exported-t5")
    """
    load(model, overrides).export(out, adapter=adapter)


def harness_model(model: Source | Sequence[Source], overrides: Overrides | None = None) -> Any:
    """Loads a language model as a model of lm-eval. It needs the extra `harness`.

    Args:
        model: As for `load`.

    Example:
        lm_eval.simple_evaluate(tj.harness_model("runs/notes"), tasks=["arc_easy"])
    """
    from transformer_jax.runs.harness import HarnessModel

    return HarnessModel(load(model, overrides))
