import json
import shutil

import numpy as np
import pytest

import transformer_jax as tj
from tests import tiny
from tests.parity import compare
from tests.parity.compare import FIXTURES
from transformer_jax.models.blueprint import weights_of

QUICK = {"train.steps": 6, "train.batch_tokens": 128, "optimizer.learning_rate": 0.01}


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text("the cat sat on a mat " * 100)
    return tmp_path / "text.txt"


def tune(preset, start, out, data, **changes):
    return tj.train(
        preset, out, {"model.pretrained": start, "data.train": data, **QUICK, **changes}
    )


def changed_weights(run, start):
    new, old = (weights_of(tj.load(model).model) for model in (run, start))
    return {name for name in old if not np.array_equal(new[name], old[name])}


def test_the_checkpoint_decides_the_shape_and_gentle_rates_replace_the_presets():
    config = tj.load_config(
        "language-model", {"model.pretrained": FIXTURES / "gpt2", "train.steps": 5}
    )
    assert (config.model.width, config.model.qk_norm, config.optimizer.name) == (16, False, "adamw")
    assert (config.train.steps, config.train.epochs, config.decode.temperature) == (5, None, 0)
    with pytest.raises(tj.UserError, match=r"has model\.width=16"):
        tj.load_config("language-model", {"model.pretrained": FIXTURES / "gpt2", "model.width": 32})


def test_training_starts_from_the_checkpoint_also_with_a_shorter_context(text):
    start = {"model.pretrained": FIXTURES / "gpt2", "model.context": 32, "model.lora_rank": 2}
    model = tj.prepare("language-model", start | {"data.train": text}).model()
    _, expected = compare.stored("gpt2")
    found = compare.run(model, expected["input_ids"][:1])
    np.testing.assert_allclose(found, expected["logits"][:1], atol=1e-4)


def test_frozen_parts_stay_and_have_no_optimizer_state(text, tmp_path):
    freeze = {"train.freeze": "embedding,decoder.blocks.0"}
    run = tune("language-model", FIXTURES / "gpt2", tmp_path / "run", text, **freeze)
    changed = changed_weights(run, FIXTURES / "gpt2")
    assert "decoder.blocks.1.mixer.query.kernel" in changed
    state = [name for name in tiny.state_bits(run) if name.startswith("optimizer")]
    assert not [name for name in [*changed, *state] if "embedding" in name or "blocks.0" in name]
    with pytest.raises(tj.UserError, match="Did you mean decoder"):
        tune(
            "language-model", FIXTURES / "gpt2", tmp_path / "b", text, **{"train.freeze": "decodr"}
        )


def test_lora_trains_low_rank_updates_that_load_export_and_fine_tuning_merge(text, tmp_path):
    start = shutil.copytree(FIXTURES / "llama-linear", tmp_path / "start")
    run = tune("language-model", start, tmp_path / "run", text, **{"model.lora_rank": 2})
    moments = [name for name in tiny.state_bits(run) if ".mu." in name]
    assert moments
    assert all(".lora_" in name for name in moments)
    assert all(name.endswith("kernel") for name in changed_weights(run, start))
    new, old = (tj.load(m).model.decoder.blocks[0].mixer.query.kernel[...] for m in (run, start))
    assert np.linalg.matrix_rank(np.asarray(new - old), tol=1e-5) == 2

    tj.export(run, tmp_path / "out")
    held_out = {"data.test": tmp_path / "run" / "held-out.jsonl"}
    assert tj.evaluate(tmp_path / "out", held_out)["loss"] == pytest.approx(
        run.scores["loss"], 1e-4
    )
    again = tj.prepare("language-model", {"model.pretrained": run.path, "data.train": text}).model()
    np.testing.assert_array_equal(again.decoder.blocks[0].mixer.query.kernel[...], new)

    shutil.rmtree(start)  # A run is complete in itself.
    assert tj.train(tmp_path / "run/config.yaml", run, {"train.steps": 8}).metrics[-1]["step"] == 8


@pytest.mark.parametrize(
    ("name", "parts"),
    [
        ("gpt2", ["we go", "\n", "no"]),
        ("llama-3", ["<s>user we go</s><s>assistant no</s><s>bot"]),
    ],
)
def test_prompts_and_answers_train_on_the_answers_only(name, parts, tmp_path):
    path = tmp_path / "a.jsonl"
    path.write_text(json.dumps({"prompt": "we go", "answer": "no"}))
    data = {"data.train": path, "data.valid": path, "model.pretrained": FIXTURES / name}
    experiment = tj.prepare("language-model", data)
    batch, tokenizer = next(experiment.batches()), experiment.tokenizer
    learned = batch["targets"][batch["weights"] > 0].tolist()
    assert (tokenizer.decode(learned).strip(), learned[-1]) == ("no", tokenizer.end)
    inputs = [token for part in parts for token in tokenizer.encode_marked(part)]
    assert batch["inputs"][batch["segments"] > 0].tolist() == inputs


def test_a_model_keeps_its_positions_though_its_rows_are_shorter(text, tmp_path):
    start = shutil.copytree(FIXTURES / "llama-linear", tmp_path / "start")
    config = json.loads((start / "config.json").read_text())
    (start / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 8192}))
    experiment = tj.prepare("language-model", {"model.pretrained": start, "data.train": text})
    assert next(experiment.batches())["inputs"].shape[1] == 1024
    experiment.save(experiment.model(), tmp_path / "run")
    tj.export(tmp_path / "run", tmp_path / "out")
    assert json.loads((tmp_path / "out/config.json").read_text())["max_position_embeddings"] == 8192


def test_a_tokenizer_with_more_ids_than_the_model_is_named(text, tmp_path):
    start = shutil.copytree(FIXTURES / "gpt2", tmp_path / "start")
    spec = json.loads((start / "tokenizer.json").read_text())
    spec["model"]["vocab"] += [[f"new{i}", -9.0] for i in range(len(spec["model"]["vocab"]), 500)]
    (start / "tokenizer.json").write_text(json.dumps(spec))
    with pytest.raises(tj.UserError, match="has 500 ids, and the model has vectors for only"):
        tj.prepare("language-model", {"model.pretrained": start, "data.train": text})


@pytest.mark.parametrize(
    ("name", "limit"), [("gpt2", {"max_length": 64}), ("t5", {"max_new_tokens": 512})]
)
def test_an_export_states_the_length_at_which_we_stop(name, limit, tmp_path):
    tj.export(FIXTURES / name, tmp_path)
    assert limit.items() <= json.loads((tmp_path / "generation_config.json").read_text()).items()


def test_an_export_keeps_the_prefix_of_its_sources(tmp_path):
    tj.export(FIXTURES / "t5", tmp_path, {"data.prefix": "say it:"})
    assert tj.load(tmp_path).config.data.prefix == "say it:"


def test_a_model_learns_its_answers(tmp_path):
    (tmp_path / "a.csv").write_text("question,answer\n" + "up,down\nleft,right\n" * 20)
    changes = {
        "data.valid": tmp_path / "a.csv",
        "train.steps": 60,
        "model.dropout": 0,
        "decode.temperature": 0,
    }
    run = tiny.train("language-model", tmp_path / "run", tmp_path / "a.csv", changes)
    assert tj.load(run)(["up", "left"]) == ["down", "right"]


def test_bart_trains_on_pairs_in_its_own_frame_and_is_scored_by_rouge(tmp_path):
    rows = [{"id": 1, "article": "the cat sat on a mat " * n, "summary": "a cat"} for n in (1, 9)]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    data = {"data.valid": tmp_path / "a.jsonl", "train.steps": 60, "model.dropout": 0}
    run = tune("summarisation", FIXTURES / "bart", tmp_path / "run", tmp_path / "a.jsonl", **data)
    assert [run.scores[kind] for kind in ("rouge1", "rouge2", "rougeL")] == [100] * 3

    experiment = tj.prepare(tmp_path / "run/config.yaml")
    batch = next(experiment.batches())
    longest = batch["source"][(batch["source_segments"] == 1).all(axis=1)][0]
    assert (len(longest), longest[0], longest[-1]) == (64, 0, 2)
    assert (batch["inputs"][0, :2].tolist(), batch["targets"][0, 0]) == ([2, 0], 0)


def test_an_encoder_pretrained_here_starts_a_classifier(documents_file, tmp_path):
    pretrained = tiny.train("masked-lm", tmp_path / "mlm", documents_file)
    assert pretrained.metrics[-1]["loss"] < pretrained.metrics[0]["loss"]
    (tmp_path / "a.tsv").write_text("A dog.\tyes\nA cat.\tno\nThe dog.\tyes\n")
    start = {"model.pretrained": pretrained.path, "data.train": tmp_path / "a.tsv"}
    new, old = (
        weights_of(tj.prepare("classification", start).model()),
        weights_of(tj.load(pretrained).model),
    )
    assert all(
        np.array_equal(x, old[n]) for n, x in new.items() if not n.startswith("head.classes")
    )
    assert tj.load(pretrained, {"task": "embedding"})("A dog.").shape == (16,)
