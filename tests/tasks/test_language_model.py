import json

import jax
import numpy as np
import pytest

import transformer_jax as tj
from tests import tiny
from tests.parity.compare import FIXTURES


def test_perplexity_equals_a_count_by_hand_document_by_document(language_run, tmp_path):
    texts = ["A dog.", "The cat sees a dog. " * 9, "Now."]
    (tmp_path / "t.jsonl").write_text("".join(json.dumps({"text": t}) + "\n" for t in texts))
    model = tj.load(language_run, {"data.test": tmp_path / "t.jsonl"})
    run, losses = jax.jit(lambda ids: jax.nn.log_softmax(model.model(ids))[0]), []
    for text in texts:
        ids = [model.tokenizer.start, *model.tokenizer.encode(text), model.tokenizer.end]
        for first in range(0, len(ids) - 1, 32):
            window = ids[first : first + 33]
            logs = np.asarray(run(np.pad(window, (0, 33 - len(window)))[None, :32]))
            losses += list(-logs[np.arange(len(window) - 1), window[1:]])
    scores = model.evaluate()
    assert (scores["examples"], scores["tokens"]) == (3, len(losses))
    assert scores["perplexity"] == pytest.approx(np.exp(np.mean(losses)), rel=1e-4)


def test_a_sample_depends_on_the_seed_and_not_on_later_inputs(language_run):
    write = tj.load(language_run)
    first = write("The dog", seed=1)
    assert write(["The dog", "A cat sees", ""], seed=1)[0] == first
    assert write("The dog", seed=2) != first
    assert len(set(write(["The dog"] * 4))) > 1


@pytest.fixture(scope="module")
def alphabet(tmp_path_factory):
    folder = tmp_path_factory.mktemp("alphabet")
    (folder / "a.txt").write_text("abcdefghij" * 500)
    settings = {"data.units": "characters", "train.steps": 60, "model.positions": "learned"}
    return tj.load(tiny.train("language-model", folder / "run", folder / "a.txt", settings))


def test_generation_goes_on_past_the_context(alphabet):
    assert alphabet("abc", temperature=0, max_new_tokens=100) == "defghijabc" * 10
    assert alphabet("abc", beams=2, max_length=7) == "defg"


def test_a_prompt_beyond_the_context_is_read_from_its_end_with_a_warning(alphabet, caplog):
    assert alphabet("abcdefghij" * 9 + "ab", temperature=0, max_new_tokens=3) == "cde"
    assert "only its end is read" in caplog.text


def test_a_long_prompt_is_read_as_far_back_as_the_context_allows():
    model = tj.load(FIXTURES / "gpt2", {"model.context": 16})
    text = "the cat sat on a mat and we go to see it"
    ids = np.array([model.tokenizer.encode(text)[-15:]])
    expected = tj.generate(model.model, ids, max_new_tokens=2).tokens[0]
    assert model(text, max_new_tokens=2).strip() == model.tokenizer.decode(expected)


def test_no_ngram_repeats_across_the_windows_of_a_long_output(alphabet):
    text = "abc" + alphabet(
        "abc",
        temperature=0,
        max_new_tokens=70,
        no_repeat_ngram_size=3,
        end_tokens=1,
        banned_tokens=tuple(range(259)),
    )
    triples = [text[i : i + 3] for i in range(len(text) - 2)]
    assert len(set(triples)) == len(triples) == 71


def test_a_least_length_counts_the_whole_output_and_not_each_window(alphabet):
    options = {
        "temperature": 0,
        "end_tokens": alphabet.tokenizer.encode("c"),
        "max_new_tokens": 200,
    }
    assert 35 <= len(alphabet("abc", min_new_tokens=35, **options)) < 50


def test_where_the_end_id_is_the_pad_id_the_end_is_still_learned(tmp_path):
    tokenizer = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "Whitespace"},
        "model": {"type": "WordLevel", "vocab": {"</s>": 0, "a": 1, "b": 2}, "unk_token": "a"},
    }
    (tmp_path / "words.json").write_text(json.dumps(tokenizer))
    (tmp_path / "a.jsonl").write_text('{"text": "a b"}\n' * 200)
    settings = {"data.tokenizer": tmp_path / "words.json", "data.pack": False, "train.steps": 60}
    settings["data.valid"] = tmp_path / "a.jsonl"
    model = tj.load(tiny.train("language-model", tmp_path / "run", tmp_path / "a.jsonl", settings))
    assert (model.tokenizer.end, model.tokenizer.size) == (0, 3)
    assert model("a", temperature=0) == " b"


def test_synthetic_data_uses_the_whole_vocabulary():
    experiment = tj.prepare("language-model", {"data.train": "synthetic", "data.vocabulary": 300})
    assert experiment.tokenizer.size == 300
    assert next(experiment.batches())["targets"].max() == 299
