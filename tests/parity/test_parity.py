"""Beside transformers itself: `make parity`. It downloads about 11 GB of models."""

import json

import numpy as np
import pytest

import transformer_jax as tj
from tests import tiny
from tests.parity import compare
from tests.parity.compare import FIXTURES, reference
from transformer_jax.tasks.text.question_answering import answer_scores

pytestmark = pytest.mark.parity

FLOAT32 = {"precision": "float32"}
TEXTS = ["The café on Main St. isn't open today, sadly.", "Why?", "Prices rose 3% in Zürich"]
SEARCHES = [{"max_new_tokens": 12, "num_beams": beams} for beams in (1, 3)]


def assert_same(loaded, place, job):
    expected = reference("outputs", place=place, **job)
    print(f"\n{place}: logits within {compare.assert_same_logits(loaded, job, expected):.1e}")
    compare.assert_same_tokens(loaded, job, expected)


@pytest.mark.parametrize(
    "name",
    [
        "google-bert/bert-base-uncased",
        "distilbert/distilbert-base-uncased",
        "FacebookAI/roberta-base",
        "FacebookAI/xlm-roberta-base",
        "answerdotai/ModernBERT-base",
        "openai-community/gpt2",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "ibm-granite/granite-3.1-1b-a400m-instruct",
        "google-t5/t5-small",
        "google/flan-t5-small",
        "facebook/bart-large-cnn",
    ],
)
def test_a_published_model_and_its_export_equal_transformers(name, tmp_path):
    loaded = tj.load(name, FLOAT32)
    job = {"texts": TEXTS, "searches": [] if loaded.task.body == "encoder" else SEARCHES}
    assert_same(loaded, name, job)
    loaded.export(tmp_path)
    assert_same(loaded, tmp_path, job)


def test_modernbert_equals_transformers_on_a_text_longer_than_its_window():
    """In float32, transformers is itself 7e-4 away from these logits, which reach 55."""
    name = "answerdotai/ModernBERT-base"
    expected = reference("exact_outputs", place=name, text=" ".join(TEXTS * 8))
    found = compare.run(tj.load(name).model, expected["ids"])
    assert np.abs(found - expected["logits"]).max() < 1e-3


def test_barts_classifier_equals_transformers():
    name = "facebook/bart-large-mnli"
    assert_same(tj.load(name), name, {"texts": TEXTS, "seconds": TEXTS[::-1]})


@pytest.mark.parametrize("name", sorted(folder.name for folder in FIXTURES.iterdir()))
def test_a_fixture_equals_its_export_in_transformers(name, tmp_path):
    tj.export(FIXTURES / name, tmp_path)
    assert_same(tj.load(FIXTURES / name), tmp_path, compare.stored(name)[0])


@pytest.mark.parametrize(
    ("preset", "changes"),
    [
        ("gpt2-124m", {"train.accumulate": 1}),
        ("llama-1b", {"model.kv_heads": 1, "model.feed_forward": 32}),
        ("llama-1b", {"model.kv_heads": 1, "model.feed_forward": 8, "model.experts": 4}),
    ],
)
def test_a_run_from_scratch_equals_its_export_in_transformers(
    preset, changes, tmp_path, documents_file
):
    loaded = tj.load(
        tiny.train(preset, tmp_path / "run", documents_file, changes), {"decode.temperature": 0}
    )
    loaded.export(tmp_path / "out")
    assert_same(loaded, tmp_path / "out", {"texts": ["A dog sees", "Now"], "searches": SEARCHES})


@pytest.mark.parametrize(("name", "rank"), [("granite-moe", 2), ("mixtral", 2), ("qwen3-moe", 0)])
def test_a_fine_tuned_mixture_equals_its_export_in_transformers(name, rank, tmp_path):
    (data := tmp_path / "text.txt").write_text("the cat sat on a mat and we go on " * 200)
    settings = {"model.pretrained": FIXTURES / name, "model.lora_rank": rank, "data.train": data}
    settings |= {"train.steps": 10, "train.log_every": 2, "optimizer.learning_rate": 0.02}
    run = tj.train("language-model", tmp_path / "run", settings)
    assert run.metrics[-1]["loss"] < run.metrics[0]["loss"] - 0.3
    (loaded := tj.load(run, {"decode.temperature": 0})).export(tmp_path / "out")
    assert_same(loaded, tmp_path / "out", compare.stored(name)[0] | {"searches": SEARCHES[:1]})


def test_the_portable_translator_is_the_same_in_transformers_and_ctranslate2(pairs_file, tmp_path):
    changes = {"train.steps": 300, "train.eval_every": 300, "model.width": 32}
    loaded = tj.load(tiny.train("translation-portable", tmp_path / "run", pairs_file, changes))
    loaded.export(tmp_path / "out")
    texts = [line.split("\t")[0] for line in pairs_file.read_text("utf-8").splitlines()[:40]]
    ours, job = loaded(texts, max_new_tokens=24), {"place": tmp_path / "out"}
    assert len(set(ours)) > 20
    assert ours == reference("written", **job, inputs=texts, options={"max_new_tokens": 24})
    greedy = {"beam_size": 1, "max_decoding_length": 24}
    assert ours == reference("converted", **job, texts=texts, options=greedy)


def test_a_chat_turn_is_transformers():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    messages, options = (
        [{"role": "user", "content": "What is the capital of France?"}],
        {"max_new_tokens": 30},
    )
    reply = tj.load(name, FLOAT32)(messages, **options)
    assert [reply] == reference("written", place=name, inputs=[messages], options=options)
    assert "Paris" in reply


@pytest.mark.parametrize("name", ["google-t5/t5-small", "google/flan-t5-small"])
def test_translations_are_transformers(name):
    texts = [f"translate English to German: {text}" for text in (*TEXTS, " ".join(TEXTS * 6))]
    options = {"max_new_tokens": 60}
    assert tj.load(name)(texts, **options) == reference(
        "written", place=name, inputs=texts, options=options
    )


@pytest.mark.parametrize("name", ["distilbert/distilbert-base-uncased", "FacebookAI/roberta-base"])
def test_filled_in_words_are_transformers(name):
    texts = ["The capital of France is [MASK].", "[MASK] rose sharply on Monday"]
    for found, theirs in zip(
        tj.load(name).predict(texts), reference("filled", place=name, texts=texts), strict=True
    ):
        assert {c["token"]: c["score"] for c in found["candidates"][0]} == pytest.approx(
            dict(theirs), abs=1e-4
        )


def test_sst2_gets_transformers_labels(real_data):
    name, path = (
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        real_data / "sst2/dev.tsv",
    )
    texts = [line.split("\t")[0] for line in path.read_text("utf-8").splitlines()[1:]]
    assert len(texts) == 872
    classify = tj.load(name, {"data.test": path})
    assert [r["label"] for r in classify(texts)] == reference("labels", place=name, texts=texts)
    print(f"\n{classify.evaluate()}")


@pytest.fixture
def articles(real_data):
    lines = (real_data / "summarisation/cnndm_250.jsonl").read_text("utf-8").split("\n")
    return [json.loads(line)["article"] for line in lines[:10]]


@pytest.mark.parametrize("options", [{"max_length": 50}, {}])
def test_barts_summaries_are_transformers_word_for_word(articles, options):
    name = "facebook/bart-large-cnn"
    found = tj.load(name)(articles, **options)
    assert found == reference("written", place=name, inputs=articles, options=options)


def test_answers_are_the_references(real_data):
    name = "distilbert/distilbert-base-cased-distilled-squad"
    answer = tj.load(name)
    examples = answer.task.read(str(real_data / "squad_sample/xquad.en.json"), answer.config.data)
    pairs = [(example.question, example.context) for example in examples]
    told = [result["answer"] for result in answer(pairs)]
    print(f"\n{len(pairs)} questions: {answer_scores([e.answers for e in examples], told)}")
    assert told == reference("answers", place=name, pairs=pairs)


def test_entities_are_transformers(articles):
    name, texts = "dslim/bert-base-NER", [article[:1500] for article in articles] + TEXTS
    found = [[[e["label"], e["start"], e["end"]] for e in own] for own in tj.load(name)(texts)]
    print(f"\n{sum(map(len, found))} entities")
    assert found == reference("entities", place=name, texts=texts)


def test_sentence_vectors_are_the_references(articles):
    name, texts = "sentence-transformers/all-MiniLM-L6-v2", articles + TEXTS
    np.testing.assert_allclose(
        tj.load(name)(texts), reference("vectors", place=name, texts=texts), atol=1e-5
    )


def test_gpt2s_perplexity_is_transformers(real_data, tmp_path):
    name, path = "openai-community/gpt2", tmp_path / "text.txt"
    path.write_text((real_data / "wikitext2/wiki.valid.raw").read_text("utf-8")[:150_000], "utf-8")
    ours, theirs = (
        tj.evaluate(name, {"data.test": path}),
        reference("perplexity", place=name, path=path),
    )
    print(f"\n{ours} against {theirs}")
    assert ours["perplexity"] == pytest.approx(theirs, rel=0.005)
