"""Tokenizers with languages or SentencePiece files, and their translators, beside transformers."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

import transformer_jax as tj
from tests import sentence_pieces
from tests.sentence_pieces import ENGLISH, GERMAN
from transformer_jax.data.io import hub

pytestmark = pytest.mark.parity

TEXTS = [
    *ENGLISH,
    *GERMAN,
    "  two  spaces\tand a tab ",
    "ﬁne ａ é 猫猫 1234",
    "a </s> b<pad>c",
    "a\n\nb",
]
PAIRS = list(zip(ENGLISH, GERMAN, strict=True))
CLASSES = {
    "nllb": "NllbTokenizer",
    "qwen": "Qwen2Tokenizer",
    "gemma": "GemmaTokenizer",
    "mistral": "LlamaTokenizer",
}
TRANSLATORS = {
    "marian": ("marian", None, None),
    "marian-tags": ("marian", None, "fr"),
    "m2m": ("m2m_100", "fr", "de"),
    "nllb": ("m2m_100", "fra_Latn", "deu_Latn"),
    "mt5": ("mt5", None, None),
}
"""Each one's family, and the languages that it is asked for."""
TOKENIZERS = [*dict.fromkeys([*TRANSLATORS, *CLASSES]), "t5-small", "modernbert"]


def reference(folder, jobs):
    """Runs all jobs in one process, and returns their results by the jobs' keys."""
    given, out = folder / "jobs.json", folder / "out.json"
    given.write_text(json.dumps(list(jobs.values()), default=str))
    script = Path(__file__).with_name("translators_reference.py")
    subprocess.run([os.environ["PEER_PYTHON"], script, given, out], check=True)
    return dict(zip(jobs, json.loads(out.read_text()), strict=True))


def asked(name):
    """The pairs as transformers is given them, and its tokenizer's languages."""
    _, source, target = TRANSLATORS[name]
    tag = f">>{target}<< " if target and not source else ""
    languages = {"src_lang": source, "tgt_lang": target} if source else {}
    return [(tag + text, translation) for text, translation in PAIRS], languages


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    folder = tmp_path_factory.mktemp("translators")
    sentence_pieces.marian(folder / "marian")
    sentence_pieces.marian(folder / "marian-tags", [">>de<<", ">>fr<<"])
    sentence_pieces.m2m_100(folder / "m2m")
    sentence_pieces.mt5(folder / "mt5")
    for name, model, files in (
        ("t5-small", "google-t5/t5-small", ["spiece.model"]),
        ("modernbert", "answerdotai/ModernBERT-base", ["tokenizer.json"]),
    ):
        (folder / name).mkdir()
        for file in (files := [*files, "config.json", "tokenizer_config.json"]):
            shutil.copy(Path(hub.fetch(model, files), file), folder / name)
    jobs = {
        ("tokenizer", x): ["make_tokenizer", folder / x, CLASSES[x], ENGLISH + GERMAN]
        for x in CLASSES
    }
    jobs |= {("model", x): ["make_model", folder / x, TRANSLATORS[x][0]] for x in TRANSLATORS}
    jobs |= {("ids", x): ["ids", folder / x, TEXTS] for x in TOKENIZERS}
    options = {"max_new_tokens": 10, "num_beams": 2}
    jobs |= {("texts", x): ["translations", folder / x, *asked(x), options] for x in TRANSLATORS}
    return folder, reference(folder, jobs)


@pytest.mark.parametrize("name", TOKENIZERS)
def test_ids_and_decoded_texts_are_transformers(published, name):
    folder, expected = published
    tokenizer = tj.Tokenizer.load(str(folder / name)).as_published()
    sources, targets, decoded = expected["ids", name]
    assert tokenizer.encode_batch(TEXTS) == sources
    assert tokenizer.for_targets().encode_batch(TEXTS) == targets
    assert list(map(tokenizer.decode, targets)) == decoded


def assert_translates_as(model, expected, **options):
    texts, logprobs = expected
    assert model(ENGLISH, **options) == texts
    assert [x["logprob"] for x in model.score(PAIRS, **options)] == pytest.approx(
        logprobs, rel=1e-3
    )


@pytest.mark.parametrize("name", TRANSLATORS)
def test_translations_and_scores_are_transformers(published, name):
    folder, expected = published
    languages = dict(zip(("source_language", "language"), TRANSLATORS[name][1:], strict=True))
    model = tj.load(folder / name)
    assert_translates_as(model, expected["texts", name], max_new_tokens=10, beams=2, **languages)


def brief_training(folder):
    data = folder / "pairs.tsv"
    data.write_text("".join(f"{source}\t{target}\n" for source, target in PAIRS), "utf-8")
    return {"data.train": data, "data.valid": data, "train.steps": 2, "decode.max_new_tokens": 10}


def test_fine_tuned_exports_translate_in_transformers_as_they_do_here(published, tmp_path):
    settings = brief_training(tmp_path)
    jobs, runs = {}, {}
    for name, (_, *languages) in TRANSLATORS.items():
        start = {
            "model.pretrained": published[0] / name,
            "data.languages": ",".join(filter(None, languages)) or None,
        }
        runs[name] = tj.train("translation", tmp_path / f"{name}-run", settings | start)
        tj.export(runs[name], tmp_path / name)
        jobs[name] = ["translations", tmp_path / name, asked(name)[0], {}, {}]
    for name, expected in reference(tmp_path, jobs).items():
        assert_translates_as(tj.load(runs[name]), expected)
        assert_translates_as(tj.load(tmp_path / name), expected)


def test_the_export_of_a_multilingual_run_takes_its_tags_in_the_text(tmp_path):
    settings = brief_training(tmp_path)
    settings |= {"data.languages": "en,de", "data.both_directions": True, "model.width": 16}
    run = tj.train("translation-portable", tmp_path / "run", settings)
    tj.export(run, tmp_path / "export")
    tags = {"de": "", "en": ">>en<< "}
    pairs = {name: [(tag + text, target) for text, target in PAIRS] for name, tag in tags.items()}
    jobs = {name: ["translations", tmp_path / "export", pairs[name], {}, {}] for name in tags}
    for name, expected in reference(tmp_path, jobs).items():
        assert_translates_as(tj.load(run), expected, language=name)
        assert_translates_as(tj.load(tmp_path / "export"), expected, language=name)
