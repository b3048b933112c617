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

    `config` and `overrides` are as for `train`.

        experiment = tj.prepare("translation", {"data.train": "pairs.tsv"})
        model, batch = experiment.model(), next(experiment.batches())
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

    `config` is a preset's name, a YAML file or a `Config`, and `overrides` changes its settings.
    With `distributed`, this process joins a cluster of hosts. The result has the run's path and its
    validation scores.

        run = tj.train("translation", "runs/ende", {"data.train": "pairs.tsv"})

    `optimizer` is an Optax optimizer, or a function that makes one from the run's schedule, its
    `steps`, or both. `added_losses` maps names to functions of the model, a batch and a random key,
    whose results are added to the mean loss. Each of `callbacks` is given a `TrainingEvent` for
    each row of the metrics.

        tj.train(config, out, optimizer=optax.lion, callbacks=[lambda event: print(event.row)])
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
    """Trains a new run in `out` that goes on from `RUN/checkpoints/STEP`, or from `RUN`'s latest.

    It has the checkpoint's weights, optimizer state and place in the data. With `cooldown`, the
    learning rate falls linearly from its value there to 0, by default in a fifth as many steps
    again. Without, the schedule stays. The other arguments are as for `train`.

        tj.branch("runs/lm/checkpoints/2000", "runs/cooled", {"train.steps": 2500})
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

    `model` is a run, whose best weights are taken, its `RUN/checkpoints/STEP`, a Hugging Face
    folder, or a name on the hub. A list of models with one tokenizer is an ensemble, which averages
    their probabilities.

        tj.load("runs/ende", {"decode.beams": 4})("A dog runs.")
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

    tj.evaluate("runs/ende", {"data.test": "test.tsv"})["bleu"]
    """
    return load(model, overrides, distributed=distributed).evaluate()


def export(
    model: Source, out: Source, overrides: Overrides | None = None, *, adapter: bool = False
) -> None:
    """Writes a model into the new folder `out`, in the format that transformers loads.

    With `adapter`, it writes a run's LoRA in PEFT's layout, and does not merge it.
    """
    load(model, overrides).export(out, adapter=adapter)


def harness_model(model: Source | Sequence[Source], overrides: Overrides | None = None) -> Any:
    """Loads a language model as a model of lm-eval. It needs the extra `harness`.

    lm_eval.simple_evaluate(tj.harness_model("runs/lm"), tasks=["arc_easy"])
    """
    from transformer_jax.runs.harness import HarnessModel

    return HarnessModel(load(model, overrides))
