"""The real data sets, as they are published. Full runs are in the guides."""

import pytest

import transformer_jax as tj

pytestmark = pytest.mark.data


def test_shakespeare_reaches_the_baselines_loss(real_data, tmp_path):
    run = tj.train("shakespeare", tmp_path, {"data.train": real_data / "tinyshakespeare/input.txt"})
    assert run.scores["loss"] <= 1.88
    assert tj.evaluate(run)["tokens"] == 111_540 + 1  # the last tenth, and the end token


def test_multi30k_stays_aligned_past_its_tab_and_no_break_spaces(real_data):
    files = [real_data / f"multi30k/train.{language}" for language in ("en", "de")]
    experiment = tj.prepare("multi30k", {"data.train": files, "train.epochs": 1})
    sides = (file.read_bytes().decode().split("\n")[:-1] for file in files)
    assert set(experiment.data.valid) <= set(zip(*sides, strict=True))
    trained = sum(batch["segments"].max(axis=1).sum() for batch in experiment.batches())
    assert trained + len(experiment.data.valid) == 29_000


def test_persian_survives_its_tokenizer(real_data):
    path = real_data / "tatoeba_en_fa/pes.txt"
    tokenizer = tj.prepare("translation", {"data.train": path}).tokenizer
    texts = [line.split("\t")[1] for line in path.read_text("utf-8").splitlines()]
    assert [tokenizer.decode(ids) for ids in tokenizer.encode_batch(texts)] == texts
