import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

import transformer_jax as tj
from transformer_jax.config import presets
from transformer_jax.training.run_folder import RunFolder


def test_of_two_rival_settings_the_last_decides():
    train = tj.load_config("shakespeare", {"train.epochs": 2, "train.batch_tokens": 99}).train
    assert (train.length(per_epoch=10), train.batch.rows(width=9)) == (20, 11)
    train = tj.load_config("multi30k", {"train.epochs": 2, "train.steps": 7}).train
    assert train.length(per_epoch=10) == 7


def test_giving_training_data_drops_the_presets_other_splits(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = tj.load_config("multi30k", {"data.test": "t.tsv", "data.train": "a.en,a.de"}).data
    assert data.train == f"{tmp_path}/a.en,{tmp_path}/a.de"
    assert (data.valid, data.test) == (None, f"{tmp_path}/t.tsv")


@pytest.mark.parametrize("name", ["multi30k-best", "shakespeare", "llama-7b"])
def test_a_printed_preset_and_a_saved_config_load_back_the_same(name, tmp_path):
    config = tj.load_config(name)
    for text in (presets.text(name), yaml.safe_dump(config.model_dump())):
        (tmp_path / "c.yaml").write_text(text)
        assert tj.load_config(tmp_path / "c.yaml") == config


def test_yaml_as_people_save_it_is_read(tmp_path):
    text = "\ufeffextends: translation\r\nmodel:\r\noptimizer:\r\n  learning_rate: 1e-3\r\n"
    (tmp_path / "c.yaml").write_bytes((text + "data:\r\n  columns: [1, 0]\r\n").encode())
    config = tj.load_config(tmp_path / "c.yaml")
    assert (config.optimizer.learning_rate, config.data.columns) == (0.001, "1,0")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"model.widht": 8}, r"no setting model.widht. Did you mean model.width"),
        ({"steps": 8}, r"train.steps"),
        ({"model.width": "wide"}, r"model.width=wide is not valid"),
        ({"model.layers": 0}, r"model.layers=0 is not valid"),
        ({"model.width": 128, "model.heads": 5}, r"model.heads=5 does not divide model.width=128"),
        ({"model.width": 12, "model.heads": 4}, r"even head size"),
        ({"model.heads": 4, "model.kv_heads": 3}, r"model.kv_heads=3 does not divide"),
        ({"precision": "half"}, r"precision=half.*bfloat16"),
        ({"decode.top_p": 2}, r"decode.top_p=2 is not valid"),
        ({"optimizer.learning_rate": "nan"}, r"finite"),
        ({"data.encoding": "klingon"}, r"data.encoding=klingon"),
        ({"task": "poetry"}, r"no task 'poetry'"),
    ],
)
def test_a_wrong_setting_is_named(overrides, message):
    with pytest.raises(tj.UserError, match=message):
        tj.load_config("translation", overrides)


@pytest.mark.parametrize(
    ("preset", "key", "value"),
    [
        ("translation", "model.horizon", 96),
        ("translation", "model.alignment", "dot"),
        ("language-model", "model.decoder_layers", 2),
        ("language-model", "model.recurrent", "gru"),
        ("language-model", "model.window", 8),
        ("gpt2-124m", "model.rotary_base", 500),
        ("rnn-luong", "model.heads", 2),
        ("swin", "model.layers", 2),
        ("image-classification", "model.context", 64),
        ("forecasting", "model.tie_embeddings", False),
    ],
)
def test_a_setting_that_the_model_would_ignore_is_refused(preset, key, value, tmp_path):
    (tmp_path / "c.yaml").write_text(yaml.safe_dump({"extends": preset, key: value}))
    for arguments in ([preset, {key: value}], [tmp_path / "c.yaml"]):
        with pytest.raises(tj.UserError, match=f"{key} would have no effect"):
            tj.load_config(*arguments)


def test_a_setting_counts_once_another_turns_it_on_and_may_always_be_left_off():
    settings = {"model.window": 8, "model.attention": "full,window", "model.decoder_layers": None}
    assert tj.load_config("language-model", settings).model.window == 8


@pytest.mark.parametrize("name", presets.summaries())
def test_a_copy_of_a_preset_sets_only_what_its_model_uses(name, tmp_path):
    (tmp_path / "c.yaml").write_text(presets.text(name))
    offline = {"model.pretrained": None}
    assert tj.load_config(tmp_path / "c.yaml", offline) == tj.load_config(name, offline)


def test_a_section_that_is_there_twice_names_its_line(tmp_path):
    (tmp_path / "c.yaml").write_text("model:\n  width: 64\nmodel:\n  layers: 2\n")
    with pytest.raises(tj.UserError, match=r"c.yaml, line 3: .*model is there twice"):
        tj.load_config(tmp_path / "c.yaml")


OVERRIDES = st.fixed_dictionaries(
    {},
    optional={
        "model.layers": st.integers(1, 1000),
        "model.qk_norm": st.booleans(),
        "model.dropout": st.floats(0, 1, exclude_max=True),
        "model.positions": st.sampled_from(["none", "alibi", "rotary+sinusoidal"]),
        "optimizer.learning_rate": st.floats(1e-12, 1e3),
        "data.prefix": st.sampled_from(["no", "1e-3", "~", "a: b # c"]) | st.text(min_size=1),
        "train.seed": st.integers(0, 2**31 - 1),
        "decode.length_penalty": st.floats(-5, 5),
    },
)


@given(OVERRIDES)
def test_overrides_as_text_set_their_keys_and_no_others(overrides):
    typed = {key: str(value) for key, value in overrides.items()}
    expected = tj.load_config("shakespeare").flat() | overrides
    assert tj.load_config("shakespeare", typed).flat() == expected


@given(overrides=OVERRIDES)
def test_any_config_comes_back_from_a_run_folder(overrides, tmp_path_factory):
    config, folder = tj.load_config("translation", overrides), tmp_path_factory.mktemp("run")
    RunFolder(folder).write_settings(config.model_dump())
    assert tj.load_config(folder / "config.yaml") == config


def test_a_context_may_grow_unless_the_user_gives_it(tmp_path):
    (tmp_path / "bare.yaml").write_text("task: translation\n")
    for source in ("translation", "language-model", tmp_path / "bare.yaml"):
        assert tj.load_config(source).model.max_context >= 2048
        assert tj.load_config(source, {"model.context": 64}).model.max_context is None
