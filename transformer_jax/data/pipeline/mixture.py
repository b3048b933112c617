"""The corpora that a run trains on, and their splits where these fit in memory."""

import logging
from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple, TypeVar

from transformer_jax.data.config import DataConfig, ResolvedCorpus
from transformer_jax.data.formats import sources
from transformer_jax.data.pipeline import holdout, overlap
from transformer_jax.errors import UserError

log = logging.getLogger(__name__)

T = TypeVar("T")


class Splits(NamedTuple, Generic[T]):
    """One corpus in memory."""

    config: ResolvedCorpus
    examples: Sequence[T]
    """All of its `train`, with what is held out."""
    train: Sequence[T]
    valid: Sequence[T]


def corpora_of(data: DataConfig) -> list[ResolvedCorpus]:
    """The corpora of a run. Some may only be scored, but one must train, and one validate."""
    corpora = data.each_corpus()
    for name, given in data.corpora.items():
        if not given.train and (given.weight or not (given.valid or given.test)):
            raise UserError(
                f"The corpus {name} has nothing to train on. Add data.corpora.{name}=FILE, or "
                "check the spelling of its name."
            )
    if not any(corpus.train for corpus in corpora):
        raise UserError("There is no training data. Add data.train=FILE to the command.")
    if not any(corpus.valid or (corpus.train and corpus.holdout) for corpus in corpora):
        raise UserError("No corpus has anything to validate on. Add data.valid=FILE.")
    return corpora


def is_kept_from_training(corpus: ResolvedCorpus) -> bool:
    """False for validation data that the user has also named for training."""
    return corpus.valid != corpus.train


def report_overlap(corpus: ResolvedCorpus, affected: int, left: int) -> None:
    """Says how many records of a corpus had validation text, and refuses one that has no other."""
    if corpus.train and not left:
        raise UserError(
            f"All of {corpus.setting('train')} is also text to validate on. Give the corpora "
            "different text, or leave this one out."
        )
    if affected:
        message = "%s: text that is validated on is left out of training, in %s record(s)."
        log.info(message, corpus.name, f"{affected:,}")


def read_corpora(
    read: Callable[[str, DataConfig], Sequence[T]],
    source: Callable[[T], str],
    data: DataConfig,
    version: int = holdout.VERSION,
) -> list[Splits[T]]:
    """Reads each corpus into memory. None trains on a `source` text that any is validated on."""
    corpora = []
    for config in corpora_of(data):
        with config.naming_errors():
            corpora.append(Splits(config, *holdout.read_splits(read, source, config, version)))
    if len(corpora) == 1:
        return corpora
    validation = [
        [(source(x),) for x in c.valid] for c in corpora if is_kept_from_training(c.config)
    ]
    shared = overlap.overlaps(validation or [[]], sources.PAIRS)[0]
    for index, corpus in enumerate(corpora):
        train = [example for example in corpus.train if shared.without((source(example),))]
        report_overlap(corpus.config, len(corpus.train) - len(train), len(train))
        corpora[index] = corpus._replace(train=train)
    return corpora
