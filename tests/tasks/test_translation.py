import jax
import numpy as np
import pytest
import sacrebleu

import transformer_jax as tj
from tests import tiny
from transformer_jax.demo.grammar import sentence_pairs


@pytest.fixture(scope="module")
def trained(tmp_path_factory, pairs_file):
    settings = {"model.width": 32, "train.steps": 300, "train.eval_every": 300}
    settings |= {"train.average": 0.9, "decode.max_new_tokens": None}
    return tiny.train("translation", tmp_path_factory.mktemp("run"), pairs_file, settings)


def test_training_learns_to_translate(trained):
    assert trained.scores["chrf"] > 35


def test_scores_equal_a_count_by_hand_over_each_example_once(trained, tmp_path):
    pairs = [(en, de.replace(" ", "  ", 1)) for en, de in sentence_pairs(23, seed=9)]
    (tmp_path / "test.tsv").write_text("".join(f"{a}\t{b}\n" for a, b in pairs), encoding="utf-8")
    translate = tj.load(trained, {"data.test": tmp_path / "test.tsv"})
    scores, tokenizer, total, tokens = translate.evaluate(), translate.tokenizer, 0, 0
    run = jax.jit(lambda *x: jax.nn.log_softmax(translate.model(*x))[0])
    for pair in pairs:
        source, target = ([*tokenizer.encode(text), tokenizer.end] for text in pair)
        arrays = source, [tokenizer.start, *target[:-1]], [1] * len(source), [1] * len(target)
        logs = np.asarray(run(*(np.pad(x, (0, 32 - len(x)))[None] for x in arrays)))
        total, tokens = total - logs[np.arange(len(target)), target].sum(), tokens + len(target)
    outputs, references = translate([en for en, _ in pairs]), [[de for _, de in pairs]]
    assert (scores["examples"], scores["tokens"]) == (23, tokens)
    assert scores["perplexity"] == pytest.approx(np.exp(total / tokens), rel=1e-4)
    assert scores["bleu"] == pytest.approx(sacrebleu.corpus_bleu(outputs, references).score)
    assert scores["chrf"] == pytest.approx(sacrebleu.corpus_chrf(outputs, references).score)
    assert "case:mixed" in scores["signature"]


def test_without_a_test_split_the_averaged_weights_score_as_in_validation(trained):
    assert tj.evaluate(trained)["loss"] == pytest.approx(trained.scores["loss"], rel=1e-5)


def test_a_long_input_is_translated_whole_and_its_neighbours_stay_aligned(trained, caplog):
    translate, sentences = tj.load(trained), [en for en, _ in sentence_pairs(8)]
    alone = translate(sentences)
    found = translate([sentences[0], " ".join(sentences), " ", "x" * 100, sentences[1]])
    assert [found[i] for i in (0, 1, 2, 4)] == [alone[0], " ".join(alone), "", alone[1]]
    assert "Input 2 is longer than model.context" in caplog.text
    assert "Input 4 is longer than model.context" in caplog.text


def test_pairs_beyond_the_context_are_skipped_and_counted(tmp_path, caplog):
    (tmp_path / "a.tsv").write_text("a\tb\n" + "a " * 50 + "\tb\n")
    data = {"data.train": tmp_path / "a.tsv", "data.valid": tmp_path / "a.tsv"}
    assert next(tj.prepare("translation", tiny.SETTINGS | data).batches())["segments"].max() == 1
    assert "1 pair(s) are longer than model.context=32 tokens, and are skipped" in caplog.text


def test_a_corpus_smaller_than_a_batch_still_trains(tmp_path):
    (tmp_path / "a.tsv").write_text("yes\tja\nno\tnein\n")
    run = tiny.train("translation", tmp_path / "run", tmp_path / "a.tsv")
    assert run.metrics[-1]["loss"] < run.metrics[0]["loss"]
