"""Scores, alternatives, stop strings, streams and conversations, against full passes."""

import concurrent.futures
import io
import itertools
import json
import shutil
import threading

import jax
import numpy as np
import pytest

import transformer_jax as tj
from tests import tiny
from tests.parity.compare import FIXTURES
from transformer_jax import cli
from transformer_jax.data.pipeline.chat import encode_chat
from transformer_jax.inference import scoring
from transformer_jax.inference.config import DecodeConfig
from transformer_jax.inference.engine import Engine
from transformer_jax.inference.requests import Request
from transformer_jax.inference.session import Session, run_requests
from transformer_jax.models.ensemble import Ensemble

TEN = {"decode.max_new_tokens": 10, "decode.min_new_tokens": 10}
OLD_RUN = tiny.ROOT / "tests/formats/1/run"
PAIRS = [x.split("\t") for x in (OLD_RUN.parent / "pairs.tsv").read_text("utf-8").splitlines()]
(FIRST, FIRST_TARGET), (SECOND, _) = PAIRS[:2]
forward = jax.jit(lambda model, *inputs: jax.nn.log_softmax(model(*inputs)))


@pytest.fixture(scope="module")
def writer():
    return tj.load(FIXTURES / "gpt2", TEN)


@pytest.fixture(scope="module")
def translator():
    return tj.load(OLD_RUN, {"decode.beams": 1, "decode.max_new_tokens": 22})


def full_pass(model, prompt, tokens, source=None):
    """The log-probability of each of the tokens after the prompt."""
    ids = np.zeros((1, model.config.context), int)
    ids[0, : len(prompt) + len(tokens) - 1] = [*prompt, *tokens[:-1]]
    rows = forward(model, ids) if source is None else forward(model, np.array([source]), ids)
    return np.asarray(rows)[0, np.arange(len(tokens)) + len(prompt) - 1, tokens]


def translation_logprob(loaded, source, target):
    tokenizer = loaded.tokenizer
    source, target = ([*tokenizer.encode(x), tokenizer.end] for x in (source, target))
    logprob = full_pass(loaded.model, [tokenizer.start], target, source).sum()
    return pytest.approx(logprob, abs=1e-3)


class Recording(Session):
    def run(self, model, mesh, requests):
        self.requests = requests
        super().run(model, mesh, requests)


def command(capsys, monkeypatch, lines, *arguments):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(lines.encode())))
    with pytest.raises(SystemExit, match="0"):
        cli.main(list(map(str, arguments)))
    return capsys.readouterr().out.split("\n")[:-1]


def test_targets_of_mixed_lengths_are_scored_in_chunks(monkeypatch):
    monkeypatch.setattr(scoring, "CHUNK", 6)
    model, ids = tiny.model(layers=1, context=16, positions="learned"), tiny.ids(17).tolist()
    targets = [scoring.Target(ids[:a], ids[a:b]) for a, b in [(1, 17), (13, 15), (2, 3), (3, 3)]]
    *found, empty = scoring.score_targets(model, tj.make_mesh(), targets)
    assert empty == []
    for target, logprobs in zip(targets, found, strict=False):
        np.testing.assert_allclose(logprobs, full_pass(model, *target[:2]), atol=1e-4)


def test_past_the_context_a_score_is_that_of_generation():
    model, mesh = tiny.model(layers=1, context=16), tj.make_mesh()
    request = Request([1, 2, 3], 25, DecodeConfig(temperature=2))
    run_requests(model, mesh, [request])
    tokens, logprobs = request.outputs[0]
    (found,) = scoring.score_targets(model, mesh, [scoring.Target(request.prompt, tokens)])
    np.testing.assert_allclose(found, logprobs, atol=1e-4)


def test_a_language_model_scores_a_target_as_it_is_written(writer, caplog):
    encode, start = writer.tokenizer.encode, [writer.tokenizer.start]
    whole, continued = writer.score(["we go", ("we", " go")])
    expected = full_pass(writer.model, start, encode("we go"))
    assert whole == {"logprob": pytest.approx(expected.sum(), abs=1e-3), "tokens": len(expected)}
    expected = full_pass(writer.model, encode("we"), encode(" go"))
    assert continued["logprob"] == pytest.approx(expected.sum(), abs=1e-3)
    long = "we go " * writer.task.context
    assert writer.score(long)["tokens"] == len(encode(long))
    assert "sliding window" in caplog.text


def test_each_token_has_its_text_and_its_logprob(writer):
    with (session := Recording()).active():
        (result,) = writer.predict("we go", token_logprobs=True)
    (request,) = session.requests
    expected = full_pass(writer.model, request.prompt, request.outputs[0].tokens)
    np.testing.assert_allclose([x["logprob"] for x in result["tokens"]], expected, atol=1e-4)
    assert result["logprob"] == pytest.approx(expected.sum(), abs=1e-3)
    assert "".join(x["token"] for x in result["tokens"]) == result["text"]


def test_a_translations_logprob_is_its_score(translator):
    (result,) = translator.predict(FIRST)
    assert result["logprob"] == translation_logprob(translator, FIRST, result["text"])
    for source in (FIRST, f"{FIRST} {SECOND}"):
        (result,) = translator.predict(source)
        score = translator.score((source, result["text"]))
        assert score["logprob"] == pytest.approx(result["logprob"], abs=1e-3)


def test_the_score_command_keeps_lines_aligned(translator, capsys, monkeypatch, caplog):
    lines = f"{FIRST}\t{FIRST_TARGET}\tnote\r\n\n{'dog ' * 300}\tHund\n"
    printed = command(capsys, monkeypatch, lines, "score", OLD_RUN, "--json")
    first, blank, too_long = map(json.loads, printed)
    assert first["logprob"] == translation_logprob(translator, FIRST, FIRST_TARGET)
    assert blank == too_long == {"logprob": None, "tokens": 0}
    assert "Input 3 gets no score" in caplog.text
    with pytest.raises(tj.UserError, match="Input 2 has no target"):
        list(translator.score_lines(["a\tb", "a"]))


def test_a_lines_alternatives_are_the_best_combinations_of_its_sentences(translator):
    lines = [FIRST, SECOND, f"{FIRST} {SECOND}"]
    results = translator.predict(lines, n_best=3, length_penalty=0)
    first, second, both = (result["alternatives"] for result in results)
    pairs = itertools.product(first, second)
    joined = [(a["logprob"] + b["logprob"], f"{a['text']} {b['text']}") for a, b in pairs]
    assert [x["text"] for x in both] == [text for _, text in sorted(joined, reverse=True)[:3]]
    assert results[2]["text"] == both[0]["text"]


def test_a_translation_goes_on_from_a_given_prefix(translator):
    prefix = next(x for _, target in PAIRS if (x := target.split()[0]) not in translator(FIRST))
    (result,) = translator.predict([(FIRST, f"{prefix} ")])
    assert result["text"].startswith(f"{prefix} ")
    assert result["logprob"] == translation_logprob(translator, FIRST, result["text"])
    assert translator(FIRST, target_prefix=prefix) == result["text"]


def test_a_stop_string_ends_generation_and_is_never_streamed(writer):
    options = {"temperature": 1, "seed": 3}
    (whole,) = writer.predict("we go", token_logprobs=True, **options)
    tokens = [x["token"] for x in whole["tokens"]]
    stop = "".join(tokens[3:6])
    expected = whole["text"].partition(stop)[0]
    with (session := Recording()).active():
        assert writer("we go", stop=stop, **options) == expected != ""
    assert len(session.requests[0].outputs[0].tokens) <= 6
    assert "".join(writer.iter_text("we go", stop=["☃", stop], **options)) == expected
    assert "".join(writer.iter_text("we go", stop=f"{stop}☃", **options)) == whole["text"]


def test_a_stop_string_ends_a_line_of_several_sentences(translator):
    (first,) = translator.predict(FIRST)
    (result,) = translator.predict(f"{FIRST} {SECOND}", stop=". ")
    assert result == {"text": first["text"][:-1], "logprob": pytest.approx(first["logprob"], 1e-2)}


@pytest.mark.parametrize(
    ("given", "stop"), [("a,b", ("a,b",)), ('["\\n", "Q:"]', ("\n", "Q:")), ("[1]", ("[1]",))]
)
def test_a_stop_setting_is_one_string_or_a_json_list(given, stop):
    assert DecodeConfig(stop=given).stop == stop


def test_sampling_calls_differ_unless_a_seed_is_given(writer):
    fresh = tj.load(FIXTURES / "gpt2", TEN | {"decode.temperature": 1})
    texts = [fresh("we go") for _ in range(2)]
    assert texts[0] != texts[1]
    assert texts == [writer("we go", temperature=1, seed=seed) for seed in range(2)]
    (result,) = fresh.predict("we go", n_best=2, seed=0)
    assert result["alternatives"][0]["text"] == texts[0] != result["alternatives"][1]["text"]


def test_the_seed_that_an_old_run_stored_is_no_seed(translator):
    assert translator.config.decode.seed is None


def test_threads_get_what_they_would_alone(writer):
    prompts = ["we go", "no", "a b", "go on"] * 2
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert list(pool.map(writer, prompts)) == list(map(writer, prompts))


def test_a_streams_reader_may_call_another_model(writer, translator):
    found = []
    writer.stream("we go", lambda _: found.append(translator(FIRST)))
    assert set(found) == {translator(FIRST)}


def test_an_iterator_passes_errors_on_and_leaves_no_thread(writer):
    threads, pieces = threading.active_count(), writer.iter_text("we go")
    assert writer("we go").startswith(next(pieces))
    pieces.close()
    assert threading.active_count() == threads
    with pytest.raises(tj.UserError, match="Give it as text"):
        list(writer.iter_text(3))


def test_weights_that_change_between_calls_are_used():
    loaded = tj.load(FIXTURES / "gpt2", TEN)
    before = loaded.predict("we go")
    loaded.model.embedding.table.set_value(loaded.model.embedding.table.get_value() * 2)
    assert loaded.predict("we go") != before


def test_a_draft_guesses_and_changes_nothing(writer, monkeypatch):
    drafted = tj.load(FIXTURES / "gpt2", TEN | {"decode.draft": FIXTURES / "gpt2"})
    expected, models, run = writer("we go"), [], Engine.run
    monkeypatch.setattr(Engine, "run", lambda x, y: (models.append(x.model), run(x, y)))
    assert drafted("we go") == expected
    assert any(model is drafted.draft for model in models)


def test_models_with_different_tokenizers_are_refused(tmp_path):
    shutil.copytree(FIXTURES / "gpt2", tmp_path, dirs_exist_ok=True)
    spec = json.loads((tmp_path / "tokenizer.json").read_text("utf-8"))
    ids = spec["model"]["vocab"]
    ids[-1], ids[-2] = ids[-2], ids[-1]
    (tmp_path / "tokenizer.json").write_text(json.dumps(spec))
    with pytest.raises(tj.UserError, match="different tokenizers"):
        tj.load([FIXTURES / "gpt2", tmp_path])
    with pytest.raises(tj.UserError, match="different tokenizers"):
        tj.load(FIXTURES / "gpt2", {"decode.draft": tmp_path})


def test_an_ensemble_averages_the_probabilities_of_unlike_models():
    members = [
        tiny.model(tj.EncoderDecoder, layers=1),
        tiny.model(tj.RecurrentEncoderDecoder, layers=1, width=8, recurrent="gru"),
    ]
    request = Request([1], 5, DecodeConfig(beams=2), source=tiny.ids(4))
    run_requests(Ensemble(members), tj.make_mesh(), [request])
    tokens, logprobs = request.outputs[0]
    each = [np.exp(full_pass(model, [1], tokens, request.source)) for model in members]
    np.testing.assert_allclose(logprobs, np.log(np.mean(each, axis=0)), atol=1e-4)


def test_an_ensemble_of_a_run_with_itself_is_that_run(translator, capsys, monkeypatch):
    line = f"{FIRST}\t{FIRST_TARGET}"
    (printed,) = command(capsys, monkeypatch, line, "score", f"{OLD_RUN},{OLD_RUN}")
    logprob, tokens = map(float, printed.split("\t"))
    assert logprob == translation_logprob(translator, FIRST, FIRST_TARGET)
    loss = tj.load([OLD_RUN, OLD_RUN]).mean_loss([(FIRST, FIRST_TARGET)])
    assert loss == pytest.approx((-logprob / tokens, tokens), abs=1e-3)


def test_a_chat_keeps_its_history_and_cache_past_the_context(capsys, monkeypatch):
    settings = {"decode.max_new_tokens": 3, "decode.temperature": 0, "model.context": 128}
    model = tj.load(FIXTURES / "llama-3", settings)
    chat, prompts, read = model.chat("no"), [], []
    submit, prefill = Engine.submit, Engine._prefill
    monkeypatch.setattr(Engine, "submit", lambda x, y: (prompts.append(y.prompt), submit(x, y)))
    monkeypatch.setattr(
        Engine, "_prefill", lambda x, y: (read.extend(map(len, y.values())), prefill(x, y))
    )
    replies = [chat("we go") for _ in range(8)] + ["".join(chat.iter_text("we go"))]
    assert [x["content"] for x in chat.messages[2::2]] == replies
    assert prompts[1] == encode_chat(model.tokenizer, chat.messages[:4])
    assert max(map(len, prompts)) + 3 <= 128 < len(encode_chat(model.tokenizer, chat.messages))
    assert all(prompt[:8] == prompts[0][:8] for prompt in prompts)  # The system message stays.
    assert max(read[1:]) < 64 and read[-1] < len(prompts[-1]) - len(prompts[0])
    assert model(chat.messages[:4]) == replies[1]
    arguments = "chat", FIXTURES / "llama-3", "--system", "no"
    arguments += tuple(f"{key}={value}" for key, value in settings.items())
    printed = command(capsys, monkeypatch, "we go\nwe go\n", *arguments)
    assert printed == [reply.translate(cli.LINE_BREAKS) for reply in replies[:2]]


def test_a_model_without_a_template_cannot_chat(writer):
    with pytest.raises(tj.UserError, match="no chat template"):
        writer.chat()


def test_the_serve_command_listens_on_loopback_by_default(capsys, monkeypatch):
    calls = []
    monkeypatch.setattr(
        "transformer_jax.serving.server.serve",
        lambda predictor, **address: calls.append((predictor.config.decode.beams, address)),
    )
    command(capsys, monkeypatch, "", "serve", FIXTURES / "gpt2", "decode.beams=3")
    assert calls == [(3, {"host": "127.0.0.1", "port": 8000})]
