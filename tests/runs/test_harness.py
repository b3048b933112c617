"""The adapter, under lm-eval itself."""

import json

import numpy as np
import pytest

import transformer_jax as tj
from benchmarks.peers.harness import FORMATS, local_task
from tests.parity.compare import FIXTURES
from tests.tasks.test_benchmarks import QUESTIONS, write
from transformer_jax import cli

pytestmark = pytest.mark.harness
GPT2 = FIXTURES / "gpt2"


def evaluate(model, path, settings, *metrics, **options):
    import lm_eval

    task = local_task("own", path, settings | {"metric_list": [{"metric": x} for x in metrics]})
    found = lm_eval.evaluate(tj.harness_model(model), {"own": task}, bootstrap_iters=0, **options)
    return found["results"]["own"], [x["filtered_resps"] for x in found["samples"]["own"]]


def test_multiple_choice_equals_our_task(tmp_path):
    path = write(tmp_path / "a.jsonl", [*QUESTIONS, QUESTIONS[0] | {"query": "we go\n"}])
    scores, answers = evaluate(GPT2, path, FORMATS["multiple-choice"], "acc", "acc_norm")
    ours, gold = tj.evaluate(GPT2, {"data.test": path}), [*(x["gold"] for x in QUESTIONS), 0]
    assert scores["acc,none"] == ours["accuracy"]
    assert scores["acc_norm,none"] == ours["normalised_accuracy"]
    loss = -np.mean([row[n][0] for row, n in zip(answers, gold, strict=True)])
    assert loss == pytest.approx(ours["loss"], rel=1e-5)


def test_a_long_text_is_read_in_the_harnesss_rolling_windows(tmp_path):
    from lm_eval.utils import get_rolling_token_windows

    text, model = "the cat sat on a mat " * 20, tj.load(GPT2)
    settings = {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "text"}
    _, ((found,),) = evaluate(
        GPT2, write(tmp_path / "a.jsonl", [{"text": text}]), settings, "bits_per_byte"
    )
    ids, expected = model.tokenizer.encode(text), 0.0
    assert len(ids) > 64
    for inputs, targets in get_rolling_token_windows(ids, model.tokenizer.start, 64, 1):
        logits = np.float64(model.model(np.array([inputs]))[0, -len(targets) :])
        expected += np.sum(logits[range(len(targets)), targets] - np.log(np.exp(logits).sum(1)))
    assert found == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("has_template", [False, True])
def test_generation_equals_predict_up_to_a_stop_string(has_template, tmp_path):
    model, prompts = FIXTURES / "llama-3", ["we go", "the cat sat"]
    whole = tj.load(model)(prompts, max_new_tokens=9, chat=has_template)
    stop = whole[0][4:6]
    settings = {"output_type": "generate_until", "doc_to_text": "text", "doc_to_target": "text"}
    settings["generation_kwargs"] = {"until": [stop], "max_gen_toks": 9, "do_sample": False}
    path = write(tmp_path / "a.jsonl", [{"text": prompt} for prompt in prompts])
    _, found = evaluate(model, path, settings, "exact_match", apply_chat_template=has_template)
    assert [x.strip() for (x,) in found] == [text.partition(stop)[0].strip() for text in whole]


def test_the_command_runs_a_task_that_a_file_describes(tmp_path, monkeypatch):
    path = write(tmp_path / "a.jsonl", QUESTIONS)
    (tmp_path / "rows.py").write_text(
        "import datasets\n"
        f"def load(**_): return {{'test': datasets.Dataset.from_list({QUESTIONS!r})}}\n"
    )
    settings = FORMATS["multiple-choice"] | {"task": "own", "test_split": "test"}
    lines = [f"{key}: {value}" for key, value in settings.items()]
    lines += ["custom_dataset: !function rows.load", "metric_list: [{metric: acc}]"]
    (tmp_path / "own.yaml").write_text("\n".join(lines))
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match="0"):
        cli.main(
            [
                "harness",
                str(GPT2),
                "precision=float32",
                "--",
                "--tasks",
                "own.yaml",
                "--output_path",
                "out",
            ]
        )
    (results,) = tmp_path.glob("out/**/results*.json")
    found = json.loads(results.read_text())["results"]["own"]["acc,none"]
    assert found == tj.evaluate(GPT2, {"data.test": path})["accuracy"]


def test_a_translator_is_refused():
    with pytest.raises(tj.UserError, match="lm-eval needs a language model"):
        tj.harness_model(FIXTURES / "t5")
