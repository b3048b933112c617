"""The calls that the commands are made of."""

from transformer_jax import logs, process, run
from transformer_jax.config import Config, Overrides, Source, load_config
from transformer_jax.experiment import Experiment
from transformer_jax.predictor import Predictor
from transformer_jax.run import Run
from transformer_jax.tasks.base import Scores
from transformer_jax.training import cluster
from transformer_jax.training.run_folder import RunFolder


def _begin(distributed: bool) -> None:
    process.keep_memory()
    if distributed:
        cluster.join()
    logs.show_messages(quiet=process.host()[0] > 0)
    process.keep_compilations()


def prepare(config: Source | Config, overrides: Overrides | None = None) -> Experiment:
    """Tokenises the data into `data.cache`, and returns the parts of a training loop."""
    settings = load_config(config, overrides)
    _begin(distributed=False)
    return Experiment(settings.suited_to_data())


def train(
    config: Source | Config,
    out: Source,
    overrides: Overrides | None = None,
    *,
    distributed: bool = False,
) -> Run:
    """Trains a preset or YAML file into the folder `out`, or resumes the run that is there."""
    settings = load_config(config, overrides)
    _begin(distributed)
    return run.train(settings.suited_to_data(), RunFolder(out))


def load(
    model: Source, overrides: Overrides | None = None, *, distributed: bool = False
) -> Predictor:
    """A run's best weights, a Hugging Face folder or a model from the hub, on all devices."""
    _begin(distributed)
    return Predictor.open(model, overrides or {})


def evaluate(
    model: Source, overrides: Overrides | None = None, *, distributed: bool = False
) -> Scores:
    """The scores on `data.test`."""
    return load(model, overrides, distributed=distributed).evaluate()


def export(model: Source, out: Source, overrides: Overrides | None = None) -> None:
    """Writes a new folder that transformers loads."""
    load(model, overrides).export(out)
