import itertools
import json

import pytest
import sacrebleu

import transformer_jax as tj
from tests import tiny
from tests.serving.conftest import Served
from transformer_jax.serving import server
from transformer_jax.tasks import corpora

WORDS = {
    "en": ("one", "two", "three", "four"),
    "de": ("eins", "zwei", "drei", "vier"),
    "fr": ("un", "deux", "trois", "quatre"),
}
NUMBERS = list(itertools.product(range(4), repeat=3))


def said(language, numbers):
    return " ".join(WORDS[language][n] for n in numbers)


def write_pairs(folder, *languages):
    path = folder / f"{'-'.join(languages)}.tsv"
    path.write_text("".join("\t".join(said(x, n) for x in languages) + "\n" for n in NUMBERS))
    return path


def two_languages(folder):
    return {
        f"data.corpora.{name}": {
            "train": write_pairs(folder, "en", name),
            "languages": f"en,{name}",
        }
        for name in ("de", "fr")
    }


def prepared(settings):
    return tj.prepare("translation", {"data.copying": 0, **settings})


def examples_in(experiment):
    """Each source's special tokens and text, and its target, over one epoch."""
    tokenizer, found = experiment.tokenizer, set()
    for batch in map(experiment.data.batches.get, range(experiment.data.batches.per_epoch)):
        for row, segments in enumerate(batch["segments"]):
            for number in range(1, segments.max() + 1):
                source = batch["source"][row][batch["source_segments"][row] == number][:-1]
                marks = "".join(x for x in tokenizer.pieces(source) if x in tokenizer.special)
                target = batch["targets"][row][segments == number]
                found.add((marks, tokenizer.decode(source), tokenizer.decode(target)))
    return found


def kept(experiment):
    held = {source for source, _ in experiment.data.valid}
    assert held
    return [n for n in NUMBERS if said("en", n) not in held]


def test_each_corpus_s_sources_have_the_tag_of_its_language(tmp_path):
    experiment = prepared(two_languages(tmp_path))
    assert examples_in(experiment) == {
        (f">>{x}<<", said("en", n), said(x, n)) for n in kept(experiment) for x in ("de", "fr")
    }


def test_in_both_directions_only_the_reverse_has_a_tag(tmp_path):
    settings = {"data.train": write_pairs(tmp_path, "en", "de"), "data.both_directions": True}
    experiment = prepared(settings)
    pairs = [(said("en", n), said("de", n)) for n in kept(experiment)]
    forward, reverse = {("", *x) for x in pairs}, {(">>source<<", *x[::-1]) for x in pairs}
    assert examples_in(experiment) == forward | reverse
    task = experiment.task
    (validated,) = corpora.validation_corpora(task, experiment.data)
    assert validated.task.direction(validated.task.setup.decode).target == "target"
    assert task.openings(task.direction(task.setup.decode), task.setup.data) == ([], [])


def test_only_tagged_back_translations_have_the_tag(tmp_path):
    (tmp_path / "mono.en").write_text("won\n")
    (tmp_path / "mono.de").write_text("eins\n")
    back = {"train": [tmp_path / "mono.en", tmp_path / "mono.de"], "back_translated": "tagged"}
    settings = {"data.train": write_pairs(tmp_path, "en", "de"), "data.corpora.back": back}
    tagged = {example for example in examples_in(prepared(settings)) if example[0]}
    assert tagged == {("<bt>", "won", "eins")}


def test_a_corpus_without_languages_among_others_that_have_them_is_refused(tmp_path):
    settings = two_languages(tmp_path) | {"data.train": write_pairs(tmp_path, "de", "fr")}
    with pytest.raises(tj.UserError, match=r"Add data\.languages=SOURCE,TARGET"):
        prepared(settings)


def test_a_model_with_a_fixed_vocabulary_is_told_new_languages_in_words(tmp_path, translation_run):
    settings = two_languages(tmp_path) | {"model.pretrained": translation_run.path}
    experiment = prepared(settings | {"model.context": 64})
    assert experiment.tokenizer.size == tj.Tokenizer.load(translation_run.path).size
    found = {(source.partition(":")[0], target) for _, source, target in examples_in(experiment)}
    assert found == {(f"to {x}", said(x, n)) for n in kept(experiment) for x in ("de", "fr")}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("languages")
    settings = {"model.width": 32, "model.dropout": 0, "train.steps": 200, "train.eval_every": 200}
    settings |= {"train.average": 0, "data.holdout": 0.1}
    return tiny.train("translation", folder / "run", None, settings | two_languages(folder))


def test_decode_language_chooses_the_language_of_translations_and_scores(trained):
    model, source = tj.load(trained), said("en", (0, 1, 2))
    for language, other in itertools.permutations(("de", "fr")):
        assert set(model(source, language=language).split()) & {*WORDS["de"], *WORDS["fr"]} <= set(
            WORDS[language]
        )
        pair = source, said(language, (0, 1, 2))
        right, wrong = (model.score(pair, language=x)["logprob"] for x in (language, other))
        assert right > wrong + 1


@pytest.mark.parametrize("options", [{}, {"language": "es"}])
def test_a_missing_or_unknown_language_gets_the_list_of_languages(trained, options):
    with pytest.raises(tj.UserError, match=r"decode\.language.*Its languages are: de, fr\."):
        tj.load(trained)("one", **options)


def test_adapting_a_multilingual_run_needs_the_language_and_keeps_the_others(trained, tmp_path):
    settings = {"model.pretrained": trained.path, "data.train": write_pairs(tmp_path, "en", "fr")}
    with pytest.raises(tj.UserError, match="Its languages are: de, fr"):
        prepared(settings)
    experiment = prepared(settings | {"data.languages": "en,fr"})
    assert {marks for marks, _, _ in examples_in(experiment)} == {">>fr<<"}
    assert experiment.task.languages.names == ["de", "fr"]


def test_a_model_without_languages_refuses_one(translation_run):
    with pytest.raises(tj.UserError, match="no languages to choose from"):
        tj.load(translation_run)("one", language="fr")


def test_a_request_to_the_server_chooses_its_language(trained):
    model = tj.load(trained)
    with server.running(model) as url:
        call = Served(model, url).call
        _, answer = call("/predict", {"inputs": "one two three", "language": "fr"})
        status, refusal = call("/predict", {"inputs": "one two three"})
    assert model("one two three", language="fr") in json.dumps(answer)
    assert (status, "de, fr" in json.dumps(refusal)) == (400, True)


def test_each_corpus_is_scored_as_it_would_be_alone(trained):
    together, last = tj.evaluate(trained), trained.metrics[-1]
    for name in ("de", "fr"):
        test = {"data.test": f"{trained.path}/held-out.{name}.jsonl", "decode.language": name}
        alone = tj.evaluate(trained, test)
        assert together[f"chrf/{name}"] == trained.scores[f"chrf/{name}"] == alone["chrf"]
        assert together[f"loss/{name}"] == pytest.approx(alone["loss"], rel=1e-4)
        assert last[f"valid_loss/{name}"] == pytest.approx(alone["loss"], rel=1e-4)
    assert last["valid_loss"] == pytest.approx((last["valid_loss/de"] + last["valid_loss/fr"]) / 2)


def test_several_references_are_scored_as_sacrebleu_does(trained, tmp_path):
    rows = [{x: f"{said(x, n)} {said(x, n[:1])}" for x in WORDS} for n in NUMBERS[::9]]
    (tmp_path / "test.jsonl").write_text("\n".join(map(json.dumps, rows)))
    settings = {"data.test": tmp_path / "test.jsonl", "data.columns": "en,fr,de"}
    model = tj.load(trained, settings | {"decode.language": "de"})
    scores, outputs = model.evaluate(), model([row["en"] for row in rows])
    references = [[row[x] for row in rows] for x in ("fr", "de")]
    assert scores["bleu"] == pytest.approx(sacrebleu.corpus_bleu(outputs, references).score)
    assert scores["chrf"] == pytest.approx(sacrebleu.corpus_chrf(outputs, references).score)
    assert scores["chrf"] > sacrebleu.corpus_chrf(outputs, references[:1]).score
    assert scores["signature"].startswith("nrefs:2|")
