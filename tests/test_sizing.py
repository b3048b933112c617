import jax
import pytest

import transformer_jax as tj
from tests import tiny
from transformer_jax.config import sizing
from transformer_jax.data.pipeline.survey import DataSize
from transformer_jax.hardware import devices
from transformer_jax.tasks.base import find_task

POD = sizing.machine_of(devices.by_name("v5e"), 8)
SMALL, LARGE = DataSize(5e4, 4e5, 100), DataSize(2.5e8, 2e9, 100)


@pytest.mark.parametrize("preset", ["translation", "language-model"])
@pytest.mark.parametrize(("size", "count"), [("2M", 2e6), ("30M", 3e7), ("1B", 1e9)])
def test_a_size_gives_about_that_many_parameters(preset, size, count):
    config = tj.load_config(preset, {"model.size": size})
    kind = tj.EncoderDecoder if preset == "translation" else tj.LanguageModel
    vocabulary = config.data.vocabulary or 32_000
    model = jax.eval_shape(lambda: kind(config.model, vocabulary, rngs=tj.Rngs(0)))
    assert sum(x.size for x in jax.tree.leaves(model)) == pytest.approx(count, rel=0.2)


def test_more_data_on_a_faster_device_gets_a_larger_model_with_less_dropout():
    config = tj.load_config("translation")
    small, large = config.sized(SMALL, sizing.LAPTOP), config.sized(LARGE, POD)
    assert large.model.width >= 4 * small.model.width
    assert large.model.dropout < small.model.dropout
    assert large.optimizer.learning_rate < small.optimizer.learning_rate
    assert large.train.batch_tokens > 8 * small.train.batch_tokens


def test_a_model_is_no_larger_than_its_data_or_its_time_can_train():
    def width(data, machine, **changes):
        return tj.load_config("translation", changes).sized(data, machine).model.width

    assert width(SMALL, POD) == width(SMALL, sizing.LAPTOP)
    assert width(LARGE, POD, **{"train.minutes": 1}) < width(LARGE, POD, **{"train.minutes": 600})


def test_given_settings_go_over_the_size_and_the_others_suit_them():
    given = {"model.width": "60", "model.layers": 5, "train.batch_size": 7, "train.steps": "1e3"}
    config = tj.load_config("translation", given).sized(LARGE, POD)
    assert (config.model.width, config.model.layers, config.model.num_decoder_layers) == (60, 5, 5)
    assert (config.train.batch_size, config.train.batch_tokens) == (7, None)
    assert (config.train.steps, config.train.epochs) == (1000, None)
    heads = tj.load_config("language-model", {"mesh.tensor": 4}).sized(SMALL, POD).model.heads
    assert heads % 4 == 0


def test_a_size_goes_over_the_shape_of_a_preset():
    model = tj.load_config("llama-1b", {"model.size": "100M"}).model
    assert (model.width < 1024, model.feed_forward, model.gated) == (True, None, True)


@pytest.mark.parametrize("setting", ["model.size=big", "model.width=wide", "train.minutes=0"])
def test_a_bad_value_is_refused_by_name(setting):
    with pytest.raises(tj.UserError, match=f"^{setting} is not valid"):
        tj.load_config("translation", dict([setting.split("=")]))


def test_the_estimate_of_the_data_counts_the_targets(tmp_path):
    (path := tmp_path / "pairs.tsv").write_text("".join(f"a{i} b c\t{i:04}é\n" for i in range(50)))
    config = tj.load_config("translation", {"data.train": path, "data.units": "characters"})
    size = find_task("translation").measure(config.overridden({"data.copying": 0}))
    assert size.tokens == pytest.approx(250, rel=0.01)


def test_the_choice_is_printed_and_stored_and_outlasts_another_machine(
    pairs_file, tmp_path, caplog, monkeypatch
):
    settings = tiny.SETTINGS | {"data.train": pairs_file, "model.size": "auto"}
    run = tj.train("translation", tmp_path / "run", settings)
    stored = tj.load(run).config
    assert f"optimizer.learning_rate={stored.optimizer.learning_rate}" in caplog.text
    monkeypatch.setattr(sizing, "choose", lambda *_, **__: {"optimizer.learning_rate": 0.5})
    tj.train("translation", run, settings)
    assert tj.load(run).config == stored


def test_no_choice_is_printed_where_every_setting_is_given(pairs_file, caplog):
    given = {"model.dropout": 0.1, "optimizer.weight_decay": 0.1, "data.train": pairs_file}
    tj.prepare("shakespeare-best", given)
    assert "tokens to train on" in caplog.text
    assert "chose" not in caplog.text


def test_adapting_a_run_of_ours_keeps_its_recipe(translation_run):
    adapted = tj.load_config("translation", {"model.pretrained": translation_run})
    original = tj.load(translation_run).config
    assert (adapted.optimizer, adapted.data.copying) == (original.optimizer, original.data.copying)
    assert (adapted.model.width, adapted.provisional) == (original.model.width, "")


def test_a_variant_of_the_task_keeps_the_recipe_too(language_run):
    adapted = tj.load_config(
        "language-model", {"model.pretrained": language_run, "task": "conversation"}
    )
    assert adapted.optimizer == tj.load(language_run).config.optimizer


def test_a_batch_in_rows_gives_the_choices_of_the_same_batch_in_tokens():
    def chosen(batch):
        config = tj.load_config("translation", batch | {"train.steps": 1000}).sized(SMALL, POD)
        return config.model, config.optimizer

    assert chosen({"train.batch_size": 64}) == chosen(
        {"train.batch_tokens": 64 * sizing.TARGET_TOKENS}
    )


def test_on_resuming_a_given_setting_goes_over_the_one_that_the_size_chose(pairs_file, tmp_path):
    settings = {k: v for k, v in tiny.SETTINGS.items() if k != "train.steps"}
    settings |= {"data.train": pairs_file, "model.size": 1000, "train.batch_tokens": 4096}
    run = tj.train("translation", tmp_path / "run", settings)
    assert tj.load(run).config.decode.length_penalty == 1.5
    steps = tiny.latest_step(run) + 2
    tj.train("translation", run, settings | {"train.steps": steps, "decode.length_penalty": 1})
    assert (tiny.latest_step(run), tj.load(run).config.decode.length_penalty) == (steps, 1)


def test_time_for_many_passes_goes_to_a_larger_model_but_given_passes_do_not():
    def sized(**changes):
        config = tj.load_config("translation", changes)
        return config.sized(DataSize(5.6e5, 4e6, 100), sizing.LAPTOP._replace(flops=1.6e11))

    assert sized(**{"train.minutes": 15}).model.width == 192
    assert sized(**{"train.epochs": 18}).model.width == 160
