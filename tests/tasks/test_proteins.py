import json

import jax
import numpy as np
import pytest

import transformer_jax as tj
from tests.parity.compare import FIXTURES
from transformer_jax import cli

ESM, SEQUENCE = FIXTURES / "esm-words", "MKTAYIAKQRQISFVKSH"


def test_contacts_from_fasta_are_transformers_whatever_the_case_lines_and_batch(tmp_path, capsys):
    (tmp_path / "a.fasta").write_text(
        f">one a note\r\n{SEQUENCE[:7].lower()}\r\n{SEQUENCE[7:]}*\r\n\r\n>two\r\n{'AG' * 14}"
    )
    arguments = ["--input", str(tmp_path / "a.fasta"), "--plot", str(tmp_path / "a.png"), "--json"]
    with pytest.raises(SystemExit, match="0"):
        cli.main(["predict", str(ESM), "--task", "contacts", *arguments])
    one, two = map(json.loads, capsys.readouterr().out.splitlines())
    assert (one["id"], np.shape(two["contacts"])) == ("one", (28, 28))
    np.testing.assert_allclose(one["contacts"], np.load(ESM / "contacts.npy"), atol=1e-4)


def test_a_blanked_token_rescales_only_its_own_sequence():
    model, ids = tj.load(ESM).model, np.array([[0, 5, 24, 6, 2, 0, 7, 8, 2]])
    run = jax.jit(lambda model, *inputs: model(*inputs))
    packed = run(model, ids, np.array([[1] * 5 + [2] * 4]))
    apart = np.hstack([run(model, ids[:, :5]), run(model, ids[:, 5:])])
    np.testing.assert_allclose(packed, apart, atol=1e-4)


def test_a_letter_that_is_no_residue_names_its_record(tmp_path):
    (tmp_path / "a.fa").write_text(">fine\nMK\n>odd\nM1K\n")
    with pytest.raises(tj.UserError, match="record odd: '1' is no amino acid"):
        tj.load(ESM, {"task": "embedding"})(tmp_path / "a.fa")


def test_a_tagger_learns_residues_counts_only_masked_in_ones_and_never_trains_on_the_test(
    tmp_path, caplog
):
    chance, labels = np.random.default_rng(0), str.maketrans("ALVG", "HHEC")
    chains = ["".join(chance.choice(list("ALVG"), 100 if n < 2 else 20)) for n in range(40)]
    for name, rows in {"chains": chains, "labels": [c.translate(labels) for c in chains]}.items():
        (tmp_path / f"{name}.fasta").write_text(
            "".join(f">{n}\n{row}\n" for n, row in enumerate(rows))
        )
    wrong = "C" + chains[0].translate(labels)[1:]
    (tmp_path / "test.csv").write_text(
        f"sequence, labels, mask\n{' '.join(chains[0])},{wrong},0.0{' 1.0' * 99}\n"
    )
    settings = {
        "data.train": [tmp_path / "chains.fasta", tmp_path / "labels.fasta"],
        "data.test": tmp_path / "test.csv",
    }
    settings |= {"model.pretrained": ESM, "train.steps": 60, "optimizer.learning_rate": 0.02}
    tag = tj.load(tj.train("residue-tagging", tmp_path / "run", settings))
    assert "Left out 1 training sequence" in caplog.text
    scores = tag.evaluate()
    assert (scores["residues"], scores["accuracy"]) == (99, 1)
    assert tag(chains[0].lower()) == chains[0].translate(labels)
