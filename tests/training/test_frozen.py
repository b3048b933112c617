"""LoRA's base: where a run keeps it, how training holds it, and its adapter for peft."""

import json
import shutil

import jax
import numpy as np
import pytest
import safetensors.numpy

import transformer_jax as tj
from tests import tiny
from tests.parity import compare
from tests.parity.compare import FIXTURES
from tests.weight_files import change_weights
from transformer_jax.layers.frozen_int8 import FrozenInt8Matrix
from transformer_jax.runs.fitting import fitted_trainer

IDS = tiny.ids(1, 12)
LORA = {
    **{"model.lora_rank": 2, "train.steps": 4, "train.batch_tokens": 128, "train.keep_every": 2},
    **{"train.average": 0.5, "optimizer.learning_rate": 0.03, "decode.max_new_tokens": 2},
}


def logits(model):
    return compare.run(tj.load(model).model, IDS)


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    (path := tmp_path_factory.mktemp("text") / "a.txt").write_text("the cat sat on a mat " * 100)
    return path


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """A hub whose one model has the commits that are folders in `tmp_path`."""

    def fetch(name, patterns, revision=None, **_):
        if not (
            folder := tmp_path / (revision or max(x.name for x in tmp_path.glob("c*")))
        ).exists():
            raise tj.UserError("Not found.")
        return str(folder)

    monkeypatch.setattr("transformer_jax.data.io.hub.fetch", fetch)
    return shutil.copytree(FIXTURES / "gpt2", tmp_path / "c1")


def test_a_base_on_the_hub_is_named_by_its_commit_and_checked(hub, text, tmp_path):
    settings = LORA | {"model.pretrained": "our/model", "data.train": text}
    run = tj.train("language-model", tmp_path / "run", settings)
    assert all(".lora_" in x for x in tiny.state_bits(run) if x.startswith(("weights", "average")))
    assert not (tmp_path / "run/checkpoints/base").exists()
    before = logits(run)
    assert np.abs(before - logits(hub)).max() > 0.1

    moved = shutil.move(run.path, tmp_path / "moved")
    change_weights(shutil.copytree(hub, tmp_path / "c2") / "model.safetensors")
    np.testing.assert_array_equal(logits(moved), before)
    tj.export(moved, tmp_path / "peft", adapter=True)
    config = json.loads((tmp_path / "peft/adapter_config.json").read_text())
    assert (config["base_model_name_or_path"], config["revision"]) == ("our/model", "c1")
    assert not (tmp_path / "peft/base").exists()
    np.testing.assert_allclose(logits(tmp_path / "peft"), before, atol=1e-4)

    change_weights(hub / "model.safetensors")
    for call in (tj.load, lambda x: tj.train(x / "config.yaml", x, {"train.steps": 6})):
        with pytest.raises(tj.UserError, match="was trained with another base than our/model"):
            call(moved)
    shutil.rmtree(hub)
    with pytest.raises(tj.UserError, match=r"needs its base, our/model.* model\.pretrained"):
        tj.load(moved)
    saved = moved / "config.yaml"
    saved.write_text(saved.read_text().replace("our/model", str(FIXTURES / "gpt2")))
    np.testing.assert_array_equal(logits(moved), before)


def test_a_run_outlives_the_run_that_it_started_from_and_goes_on_exactly(text, tmp_path):
    start = {"model.pretrained": FIXTURES / "llama-linear", "data.train": text}
    experiment = tj.prepare("language-model", start)
    experiment.save(experiment.model(), tmp_path / "base")
    settings = LORA | {"model.pretrained": tmp_path / "base", "data.train": text}
    run = tj.train(
        "language-model", tmp_path / "run", settings | {"tuning.frozen_precision": "int8"}
    )
    shutil.rmtree(tmp_path / "base")

    branch = tj.branch(run.checkpoints[2], tmp_path / "branch", cooldown=False)
    assert tiny.state_bits(branch) == tiny.state_bits(run)
    before = logits(run)
    shutil.rmtree(run.path)
    tj.export(branch, tmp_path / "peft", adapter=True)
    np.testing.assert_allclose(
        logits(shutil.move(tmp_path / "peft", tmp_path / "b")), before, atol=1e-4
    )
    np.testing.assert_array_equal(logits(tmp_path / "b/base"), logits(FIXTURES / "llama-linear"))

    (tmp_path / "branch/checkpoints/base.json").unlink()
    with pytest.raises(tj.UserError, match=r"base\.json is missing"):
        tj.load(branch)


@pytest.mark.parametrize(
    ("settings", "matrix", "table"),
    [
        ({}, "float32", "float32"),
        ({"precision": "bfloat16"}, "bfloat16", "float32"),
        ({"tuning.frozen_precision": "float16"}, "float16", "float16"),
        ({"tuning.frozen_precision": "int8"}, "int8", "bfloat16"),
    ],
)
def test_training_holds_the_base_in_the_type_that_is_asked_for(settings, matrix, table, text):
    start = {"model.pretrained": FIXTURES / "llama-linear", "data.train": text}
    experiment = tj.prepare("language-model", LORA | start | settings)
    trainer = fitted_trainer(experiment.config, experiment.task, experiment.data.batches, 1)
    names = (
        "decoder.blocks.0.mixer.key.kernel",
        "embedding.table",
        "decoder.blocks.0.mixer.key.lora_up",
    )
    found = [jax.tree.leaves(trainer.abstract_state.weights[name])[0].dtype.name for name in names]
    assert found == [matrix, table, "float32"]


def test_a_gradient_passes_through_an_8_bit_matrix():
    layer, x = tj.Linear(64, 8, bias=False, rngs=tj.Rngs(0)), tiny.normal(3, 64)
    matrix = np.asarray(layer.kernel[...])
    layer.kernel.set_value(FrozenInt8Matrix.rounded(matrix, layer.compute))
    gradient = jax.jit(jax.grad(lambda x: (layer(x) ** 2).sum() / 2))(x)
    np.testing.assert_allclose(gradient, x @ matrix.T @ matrix, atol=0.02)


def write_adapter(folder, tensors, **config):
    config = {"peft_type": "LORA", "base_model_name_or_path": str(FIXTURES / "gpt2")} | config
    (folder / "adapter_config.json").write_text(json.dumps(config))
    named = {f"base_model.model.transformer.{name}.weight": x for name, x in tensors.items()}
    safetensors.numpy.save_file(named, folder / "adapter_model.safetensors")
    return folder


DOWN, UP = tiny.normal(4, 16), tiny.normal(48, 4, seed=1)
FACTORS = {"h.1.attn.c_attn.lora_A": DOWN, "h.1.attn.c_attn.lora_B": UP}


@pytest.mark.parametrize(
    ("config", "scale"),
    [
        ({"lora_alpha": 2}, 0.5),
        ({"lora_alpha": 2, "use_rslora": True}, 1),
        ({"lora_alpha": 2, "alpha_pattern": {"attn.c_attn": 12}}, 3),
    ],
)
def test_an_adapter_adds_its_scaled_product_to_the_base(config, scale, tmp_path):
    new, old = (
        tj.load(path).model.decoder.blocks[1].mixer.key.kernel[...]
        for path in (write_adapter(tmp_path, FACTORS, **config), FIXTURES / "gpt2")
    )
    np.testing.assert_allclose(new - old, scale * UP[16:32] @ DOWN, atol=1e-5)


@pytest.mark.parametrize(
    ("tensors", "config", "message"),
    [
        (FACTORS, {"use_dora": True}, "has use_dora=True"),
        (FACTORS, {"peft_type": "IA3"}, "has peft_type=IA3"),
        (FACTORS, {"init_lora_weights": "pissa"}, "has init_lora_weights=pissa"),
        (FACTORS | {"h.1.ln_1": DOWN}, {}, r"h\.1\.ln_1\.weight, that is no update"),
        (FACTORS | {"h.1.attn.c_attn.lora_B": UP[:40]}, {}, r"does not fit h\.1\.attn"),
    ],
)
def test_an_adapter_that_would_load_wrongly_is_refused(tensors, config, message, tmp_path):
    with pytest.raises(tj.UserError, match=message):
        tj.load(write_adapter(tmp_path, tensors, **config))


def test_a_model_without_lora_has_no_adapter_to_export(tmp_path):
    with pytest.raises(tj.UserError, match=r"is no run with model\.lora_rank"):
        tj.export(FIXTURES / "gpt2", tmp_path / "out", adapter=True)


def test_a_step_of_dpo_trains_lora_on_8_bit_experts(tmp_path):
    (path := tmp_path / "a.jsonl").write_text('{"prompt": "we", "chosen": "go", "rejected": "no"}')
    start = {"model.pretrained": FIXTURES / "mixtral", "data.train": path, "data.valid": path}
    experiment = tj.prepare("preference", LORA | start | {"tuning.frozen_precision": "int8"})
    trainer = fitted_trainer(experiment.config, experiment.task, experiment.data.batches, 4)
    state, _ = jax.eval_shape(
        trainer.train_step, trainer.abstract_state, next(experiment.batches())
    )
    layer = "decoder.blocks.0.feed_forward.experts.up"
    assert state.weights[f"{layer}.kernel"].values.dtype == np.int8
    assert f"{layer}.lora_up" in trainer.trained


def test_an_adapter_keeps_a_prefix_that_its_base_on_the_hub_lacks(hub, tmp_path):
    shutil.copytree(FIXTURES / "t5", tmp_path / "c2")
    (path := tmp_path / "a.tsv").write_text("".join(f"a{' cat' * n}\ta mat\n" for n in range(9)))
    settings = {"model.pretrained": "our/model", "data.train": path, "data.prefix": "the:"}
    run = tj.train("translation", tmp_path / "run", LORA | settings | {"train.steps": 1})
    tj.export(run, tmp_path / "peft", adapter=True)
    assert tj.load(tmp_path / "peft").config.data.prefix == "the:"


def test_an_adapter_may_update_one_expert(tmp_path):
    old = tj.load(FIXTURES / "mixtral").model.decoder.blocks[0].feed_forward.experts.up.kernel[...]
    down, up = tiny.normal(2, old.shape[2]), tiny.normal(old.shape[1], 2, seed=1)
    module = "base_model.model.model.layers.0.block_sparse_moe.experts.1.w3"
    write_adapter(tmp_path, {}, base_model_name_or_path=str(FIXTURES / "mixtral"), lora_alpha=2)
    factors = {f"{module}.lora_A.weight": down, f"{module}.lora_B.weight": up}
    safetensors.numpy.save_file(factors, tmp_path / "adapter_model.safetensors")
    new = tj.load(tmp_path).model.decoder.blocks[0].feed_forward.experts.up.kernel[...]
    np.testing.assert_allclose(new[1] - old[1], up @ down, atol=1e-5)
    np.testing.assert_array_equal(new[0], old[0])
