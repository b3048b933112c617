"""The calls that the commands are made of."""

from collections.abc import Sequence

from transformer_jax.config.schema import Config, Overrides, Source, load_config
from transformer_jax.errors import check_not_redacted
from transformer_jax.hardware import process
from transformer_jax.runs import resume
from transformer_jax.runs import train as training_run
from transformer_jax.runs.experiment import Experiment
from transformer_jax.runs.predictor import Predictor
from transformer_jax.runs.train import Run
from transformer_jax.tasks.base import Scores
from transformer_jax.training import cluster
from transformer_jax.training.run_folder import RunFolder
from transformer_jax.utils import logs


def tune_process() -> None:
    """Sets up the whole process as the command line does. Call it before JAX computes anything.

    Progress messages go to standard error, compiled programs are cached on disk, and JAX may take
    90% of a GPU's memory. Freed memory is kept for the next step, which makes a CPU faster. No
    other call changes settings of the process.
    """
    process.keep_memory()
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
    return Experiment(settings.suited_to_data())


@logs.root_logger_preserved()
def train(
    config: Source | Config,
    out: Source,
    overrides: Overrides | None = None,
    *,
    distributed: bool = False,
) -> Run:
    """Trains a model into the folder `out`, or resumes the run that is there.

    `config` is a preset's name, a YAML file or a `Config`, and `overrides` changes its settings.
    With `distributed`, this process joins a cluster of hosts. The result has the run's path and its
    validation scores.

        run = tj.train("translation", "runs/ende", {"data.train": "pairs.tsv"})
    """
    folder = RunFolder(out)
    folder.check_path()
    request = resume.read_request(config, overrides or {}, folder)
    _join_hosts(distributed)
    return training_run.train(request, folder)


@logs.root_logger_preserved()
def load(
    model: Source | Sequence[Source],
    overrides: Overrides | None = None,
    *,
    distributed: bool = False,
) -> Predictor:
    """Loads a model onto all devices, and returns a `Predictor` that can be called on inputs.

    `model` is a run, whose best weights are taken, a Hugging Face folder, or a name on the hub.
    A list of models with one tokenizer is an ensemble, which averages their probabilities.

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
    predictor = load(model, overrides, distributed=distributed)
    check_not_redacted(predictor.config.data.test or predictor.config.data.valid or "")
    return predictor.evaluate()


def export(model: Source, out: Source, overrides: Overrides | None = None) -> None:
    """Writes a model into the new folder `out`, in the format that transformers loads."""
    load(model, overrides).export(out)
