"""The preset whose export other programs run. `make parity` holds it against them."""

import json

import numpy as np

import transformer_jax as tj
from tests import tiny
from tests.parity import compare


def test_the_export_has_m2m_100s_ids_and_the_runs_logits(pairs_file, tmp_path):
    settings = tiny.settings_for("translation-portable") | {"data.train": pairs_file}
    experiment = tj.prepare("translation-portable", settings | {"model.zero_outputs": False})
    model, tokenizer = experiment.model(), experiment.tokenizer
    experiment.save(model, tmp_path / "run")
    tj.export(tmp_path / "run", tmp_path / "out")
    config = json.loads((tmp_path / "out/config.json").read_text())
    assert (config["model_type"], config["decoder_start_token_id"]) == ("m2m_100", 0)

    exported = tj.load(tmp_path / "out")
    assert exported.tokenizer.pieces([0, 1, 2]) == ["<s>", "<pad>", "</s>"]
    assert exported.tokenizer.settings["unk_token"]  # CTranslate2 cannot load a model without.
    ids = tokenizer.encode("A dog sees")
    assert exported.tokenizer.encode("A dog sees") == ids
    source = np.array([ids])
    found = compare.run(exported.model, source, np.array([[exported.tokenizer.start, *ids]]))
    expected = np.array(compare.run(model, source, np.array([[tokenizer.start, *ids]])))
    expected[..., :2] = expected[..., [1, 0]]
    np.testing.assert_allclose(found, expected, atol=1e-4)
