import dataclasses
import json
import shutil

import jax
import numpy as np
import pytest
import sacrebleu

import transformer_jax as tj
from tests import tiny
from tests.parity.compare import FIXTURES
from transformer_jax.data.tokenizers.tokenizer import Tokenizer
from transformer_jax.demo.grammar import sentence_pairs
from transformer_jax.tasks.text.languages import Openings


@pytest.fixture(scope="module")
def trained(tmp_path_factory, pairs_file):
    settings = {"model.width": 32, "model.context": 48, "train.steps": 300, "train.eval_every": 300}
    settings |= {"train.average": 0.9, "decode.max_new_tokens": None, "data.max_skipped": 0.1}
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
        logs = np.asarray(run(*(np.pad(x, (0, 48 - len(x)))[None] for x in arrays)))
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
    assert "Input 2 is longer" not in caplog.text
    assert "Input 4 is longer than model.context" in caplog.text


def test_a_translator_of_sentences_takes_a_line_sentence_by_sentence(trained):
    translate, (first, second) = tj.load(trained), (en for en, _ in sentence_pairs(2))
    alone = translate([first, second])
    together = [f"{first} {second}", f"{first}\n\n{second}"]
    assert translate(together) == [" ".join(alone), "\n\n".join(alone)]


def parts(task, text, **options):
    splitter = task.splitter_for(task.setup.decode.updated(**options), Openings([], []))
    (found,) = dataclasses.replace(splitter, max_length=1000).prepare({0: text})
    return [task.tokenizer.decode(part.ids) for part in found.parts]


def prepared(tmp_path, rows, **settings):
    (tmp_path / "a.tsv").write_text("".join(f"{a}\t{b}\n" for a, b in rows), "utf-8")
    data = {"data.train": tmp_path / "a.tsv", "data.valid": tmp_path / "a.tsv"}
    return tj.prepare("translation", data | settings)


def test_a_translator_of_paragraphs_takes_a_line_whole_unless_told_otherwise(tmp_path):
    task = prepared(tmp_path, [(f"{a} {a}", f"{b} {b}") for a, b in sentence_pairs(20)]).task
    assert parts(task, "We go. We stay.") == ["We go. We stay."]
    assert parts(task, "We go. We stay.", by_sentence=True) == ["We go.", "We stay."]


def test_a_run_of_the_first_format_translates_by_sentence_and_scores_by_script(tmp_path):
    task = tj.load(shutil.copytree(tiny.ROOT / "tests/formats/1/run", tmp_path / "run")).task
    assert parts(task, "Mr. Smith met Dr. Brown. We go.") == ["Mr. Smith met Dr. Brown.", "We go."]
    assert "tok:char" in task.compare(["ねこです"], ["ねこです"])["signature"]


def test_bleu_suits_the_script_unless_the_user_names_a_tokenizer(trained):
    output, reference = ["犬が公園を走る。"], ["犬が公園を走った。"]
    scores = tj.load(trained).task.compare(output, reference)
    expected = sacrebleu.corpus_bleu(output, [reference], tokenize="char").score
    assert (scores["bleu"], "tok:char" in scores["signature"]) == (pytest.approx(expected), True)
    named = tj.load(trained, {"data.bleu_tokenizer": "13a"}).task
    assert named.compare(output, reference)["bleu"] == 0


ONE_LONG = [("a", "b"), ("a " * 300, "b")]


def test_the_context_grows_to_hold_the_longest_pair(tmp_path):
    experiment = prepared(tmp_path, ONE_LONG, **{"train.epochs": 1})
    assert experiment.config.model.context == 512
    assert sum(batch["segments"].max(axis=1).sum() for batch in experiment.batches()) == 2


def test_a_context_that_the_user_sets_is_kept_and_skipping_needs_their_word(tmp_path, caplog):
    with pytest.raises(tj.UserError, match=r"1 of 2 .*model\.context=302 .*max_skipped=0\.5\."):
        prepared(tmp_path, ONE_LONG, **{"model.context": 32})
    experiment = prepared(tmp_path, ONE_LONG, **{"model.context": 32, "data.max_skipped": 0.5})
    assert next(experiment.batches())["segments"].max() == 1
    assert "1 example(s) are longer than model.context=32 tokens, and are skipped" in caplog.text


def test_characters_that_a_published_tokenizer_cannot_spell_are_named(tmp_path):
    many = "".join(map(chr, range(0x4E00, 0x4E40)))  # more than the model has spare vectors for
    rows, start = [("a cat", "a cat"), ("a cat", many)], {"model.pretrained": FIXTURES / "t5"}
    with pytest.raises(tj.UserError, match=r"1 of 2 examples have characters .*'[一-丿]'"):
        prepared(tmp_path, rows, **start)
    experiment = prepared(tmp_path, rows, **start, **{"data.max_skipped": 0.5})
    assert next(experiment.batches())["segments"].max() == 1


def test_spare_token_vectors_go_to_characters_that_the_tokenizer_lacks(tmp_path):
    start = shutil.copytree(FIXTURES / "t5", tmp_path / "start")
    config = json.loads((start / "config.json").read_text())
    (start / "config.json").write_text(json.dumps(config | {"vocab_size": 100}))
    experiment = prepared(tmp_path, [("a cat", "kočka {x}")], **{"model.pretrained": start})
    batch, tokenizer = next(experiment.batches()), experiment.tokenizer
    assert tokenizer.decode(batch["targets"][batch["weights"] > 0]) == "kočka {x}"
    assert tokenizer.encode("a cat") == Tokenizer.load(str(start)).encode("a cat")


def test_a_corpus_smaller_than_a_batch_still_trains(tmp_path):
    (tmp_path / "a.tsv").write_text("yes\tja\nno\tnein\n")
    run = tiny.train("translation", tmp_path / "run", tmp_path / "a.tsv")
    assert run.metrics[-1]["loss"] < run.metrics[0]["loss"]
