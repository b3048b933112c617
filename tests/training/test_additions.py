"""An optimizer, losses and callbacks from Python."""

import dataclasses
from pathlib import Path

import jax
import numpy as np
import optax
import pytest

import transformer_jax as tj
from tests import tiny
from transformer_jax import sharding
from transformer_jax.training.additions import Additions

SHAPES = {"w": jax.ShapeDtypeStruct((8, 4), "float32"), "b": jax.ShapeDtypeStruct((4,), "float32")}


def l2(model, batch, key):
    return 0.05 * (model.embedding.table[...] ** 2).sum()


def noisy(schedule):
    """Its state has a random key, and arrays of other shapes than the weights'."""
    return optax.chain(optax.add_noise(1e-4, 0.5, jax.random.key(0)), optax.adafactor(schedule))


def train(out, data, **additions):
    settings = {"data.train": data, **tiny.SETTINGS}
    return tj.train("language-model", out, settings, **additions)


def count_rows(event):
    event.state["rows"] = event.row["rows"] = event.state.get("rows", 0) + 1


@pytest.fixture(scope="module")
def own_run(tmp_path_factory, documents_file):
    additions = {"optimizer": noisy, "added_losses": {"l2": l2}, "callbacks": [count_rows]}
    return train(tmp_path_factory.mktemp("own"), documents_file, **additions)


def test_a_step_is_the_optimizers_on_the_mean_loss_plus_the_added_one(documents_file):
    changes = {"model.dropout": 0, "train.accumulate": 2}
    experiment = tj.prepare(
        "language-model", {"data.train": documents_file, **tiny.SETTINGS, **changes}
    )
    additions, batch = Additions(optax.sgd(0.1), {"l2": l2}), next(experiment.batches())
    trainer = dataclasses.replace(experiment.trainer(tj.make_mesh()), additions=additions)
    state = trainer.initial_state()

    def objective(weights):
        model = trainer.blueprint.merge(weights)
        loss = experiment.loss(model, batch)
        return loss.objective / loss.weight + l2(model, batch, None)

    gradients = jax.jit(jax.grad(objective))(state.weights)
    expected = {
        name: np.array(x) - 0.1 * np.array(gradients[name]) for name, x in state.weights.items()
    }
    for name, x in trainer.train_step(state, batch)[0].weights.items():
        np.testing.assert_allclose(x, expected[name], atol=1e-6)


def test_a_run_that_a_callback_stopped_resumes_exactly(own_run, tmp_path, documents_file):
    seen = {}

    def stop(event):
        if event.step == 4:
            seen["table"] = np.array(event.model.embedding.table[...])
            seen["text"] = event.predict("A dog", temperature=0)
            event.stop()

    additions = {"optimizer": noisy, "added_losses": {"l2": l2}}
    stopped = train(tmp_path, documents_file, **additions, callbacks=[count_rows, stop])
    loaded = tj.load(stopped)
    assert (stopped.scores["step"], loaded("A dog", temperature=0)) == (4, seen["text"])
    np.testing.assert_array_equal(loaded.model.embedding.table[...], seen["table"])

    resumed = train(tmp_path, documents_file, **additions, callbacks=[count_rows])
    assert tiny.state_bits(resumed) == tiny.state_bits(own_run)
    assert [row["rows"] for row in resumed.metrics] == [1, 2, 3, 4, 5, 6]


def test_the_additions_are_in_the_metrics_and_the_report(own_run):
    assert all(row["l2"] > 0 for row in own_run.metrics)
    page = Path(own_run.report).read_text("utf-8")
    assert "given in Python" in page
    assert "<th>added losses</th><td>l2</td>" in page


@pytest.mark.parametrize(
    ("additions", "message"),
    [
        ({"added_losses": {"l2": l2}}, "an optimizer from Python"),
        ({"optimizer": noisy}, r"added losses \[l2\], and is now given \[\]"),
    ],
)
def test_resuming_without_an_addition_is_refused(own_run, documents_file, additions, message):
    before = tiny.contents(own_run)
    with pytest.raises(tj.UserError, match=message):
        train(own_run, documents_file, **additions)
    assert tiny.contents(own_run) == before


@pytest.mark.parametrize("other", [optax.sgd(0.2), optax.sgd(0.1, momentum=0.9), optax.sgd])
def test_another_optimizer_or_other_settings_of_it_are_told_apart(other):
    record = Additions(optax.sgd(0.1)).record(SHAPES, 10)
    Additions(optax.sgd(0.1)).check(record, SHAPES, "run")
    for saved in (record, {}):
        with pytest.raises(tj.UserError, match="another optimizer"):
            Additions(other).check(saved, SHAPES, "run")


@pytest.mark.parametrize(
    ("optimizer", "rate", "follows_schedule"),
    [
        (optax.sgd, 0.5, True),
        (lambda steps, scale=2: optax.sgd(scale / steps), 0.2, False),
        (lambda steps, lr: optax.sgd(lambda step: lr(step) * steps), 5, True),
    ],
)
def test_a_function_gets_the_schedule_and_the_steps_that_it_asks_for(
    optimizer, rate, follows_schedule
):
    additions, weights = Additions(optimizer), {"w": np.ones(1, "float32")}
    made = additions.make_optimizer(lambda step: 0.5, 10)
    assert float(made.update(weights, made.init(weights), weights)[0]["w"][0]) == pytest.approx(
        -rate
    )
    assert additions.follows_schedule == follows_schedule


def test_an_optimizers_state_is_sharded_like_its_weight_only_where_it_has_that_shape(
    documents_file,
):
    experiment = tj.prepare("language-model", {"data.train": documents_file, **tiny.SETTINGS})
    optimizer = optax.adafactor(0.1, min_dim_size_to_factor=2, momentum=0.9)
    trainer = experiment.trainer(sharding.abstract_mesh(tj.MeshConfig(fsdp=8), 8))
    state = dataclasses.replace(trainer, additions=Additions(optimizer)).abstract_state
    table, factored = state.weights["embedding.table"], state.optimizer[0].v_row["embedding.table"]
    alike = [x for x in jax.tree.leaves(state.optimizer) if x.shape == table.shape]
    assert [x.sharding for x in alike] == [table.sharding]
    assert table.sharding.shard_shape(table.shape) != table.shape
    assert factored.sharding.shard_shape(factored.shape) == factored.shape


@pytest.mark.parametrize(
    ("additions", "message"),
    [
        ({"optimizer": "lion"}, "optimizer is a str"),
        ({"added_losses": l2}, "must map names to functions"),
        ({"added_losses": {"loss": l2}}, "logs loss itself"),
        ({"callbacks": count_rows}, "a list of functions"),
    ],
)
def test_an_addition_of_the_wrong_kind_is_refused_first(tmp_path, additions, message):
    with pytest.raises(tj.UserError, match=message):
        train(tmp_path, tmp_path / "missing.txt", **additions)
