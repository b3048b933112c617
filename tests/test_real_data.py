"""The real data sets, as they are published. Full runs are in the guides."""

import json

import jax
import numpy as np
import pytest

import transformer_jax as tj

pytestmark = pytest.mark.data


def test_shakespeare_reaches_the_baselines_loss(real_data, tmp_path):
    run = tj.train("shakespeare", tmp_path, {"data.train": real_data / "tinyshakespeare/input.txt"})
    assert run.scores["loss"] <= 1.88
    assert tj.evaluate(run)["tokens"] == 111_540 + 1  # the last tenth, and the end token


def test_multi30k_stays_aligned_past_its_tab_and_no_break_spaces(real_data):
    files = [real_data / f"multi30k/train.{language}" for language in ("en", "de")]
    experiment = tj.prepare("multi30k", {"data.train": files, "train.epochs": 1, "data.copying": 0})
    sides = (file.read_bytes().decode().split("\n")[:-1] for file in files)
    assert set(experiment.data.valid) <= set(zip(*sides, strict=True))
    trained = sum(batch["segments"].max(axis=1).sum() for batch in experiment.batches())
    assert trained + len(experiment.data.valid) == 29_000


def test_persian_survives_its_tokenizer(real_data):
    path = real_data / "tatoeba_en_fa/pes.txt"
    tokenizer = tj.prepare("translation", {"data.train": path}).tokenizer
    texts = [line.split("\t")[1] for line in path.read_text("utf-8").splitlines()]
    assert [tokenizer.decode(ids) for ids in tokenizer.encode_batch(texts)] == texts


def test_etth1s_usual_split_has_the_published_windows_and_last_value_error(real_data):
    path = real_data / "etth1/ETTh1.csv"
    experiment = tj.prepare("forecasting", {"data.train": path, "data.split": "8640,2880,2880"})
    windows = experiment.task.read(str(path), experiment.config.data)
    values = np.array([window.values[335:] for window in windows])
    assert len(windows) == 7 * 2785
    # Zeng et al. (2023) give 1.295 for repeating the last value.
    assert np.mean((values[:, 1:] - values[:, :1]) ** 2) == pytest.approx(1.295, abs=0.002)


def test_amazon_beautys_first_numbers_are_users(real_data):
    facts = tj.prepare(
        "recommendation", {"data.train": real_data / "amazon_beauty/Beauty.txt"}
    ).task.facts
    assert (len(facts["items"]), sum(facts["counts"])) == (12_101, 198_502 - 2 * 22_363)


@pytest.mark.hub
def test_whisper_hears_a_librispeech_clip(real_data):
    (found,) = tj.load("openai/whisper-tiny").predict(
        real_data / "librispeech_clips/1089-134691-0000.flac"
    )
    assert (found["text"], found["language"]) == ("He could wait no longer.", "en")


@pytest.mark.hub
@pytest.mark.parametrize(
    ("name", "tokens", "loss"),
    [
        ("instructions/instruction-data.json", 142, 0.81176),
        ("conversations/dummy_conversation.json", 274, 3.47684),
    ],
)
def test_instructions_and_conversations_reach_a_chat_model_in_the_form_that_it_knows(
    real_data, tmp_path, name, tokens, loss
):
    """The figures are transformers', for the assistant's turns in the first eight records."""
    (tmp_path / "first.json").write_text(
        json.dumps(json.loads((real_data / name).read_bytes())[:8])
    )
    settings = {"model.pretrained": "HuggingFaceTB/SmolLM2-135M-Instruct", "train.batch_size": 8}
    settings |= {"data.train": tmp_path / "first.json", "data.valid": real_data / name}
    experiment = tj.prepare(
        "language-model", settings | {"train.epochs": 1, "precision": "float32"}
    )
    model = experiment.model()
    found = [jax.jit(experiment.loss)(model, batch) for batch in experiment.batches()]
    assert sum(part.weight for part in found) == tokens
    assert sum(part.total for part in found) / tokens == pytest.approx(loss, abs=1e-3)
