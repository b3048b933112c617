import json
import math
import shutil

import numpy as np
import pytest

import transformer_jax as tj
from tests import tiny
from tests.parity.compare import FIXTURES, run
from transformer_jax.data.config import DataConfig
from transformer_jax.data.formats import sources

PROMPTS = ["we go", "the cat", "a mat", "the cat sat on", "on a mat we go", "no"]
ROWS = [{"prompt": prompt, "chosen": "the cat sat", "rejected": "no"} for prompt in PROMPTS]
USER, YES, NO = (
    {"role": role, "content": text}
    for role, text in (("user", "Go?\n\nnow"), ("assistant", "yes"), ("assistant", "no"))
)


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def gap(model, tokenizer, prompt):
    """log p(chosen) - log p(rejected), each after the prompt and a line feed, and with its end."""
    asked, logprobs = tokenizer.encode(prompt) + tokenizer.encode("\n"), []
    for answer in (ROWS[0]["chosen"], ROWS[0]["rejected"]):
        ids = [*asked, *tokenizer.encode(answer), tokenizer.end]
        logits = np.float64(run(model, np.pad(ids, (0, 48 - len(ids)))[None])[0])
        logits -= np.log(np.exp(logits).sum(axis=1, keepdims=True))
        logprobs.append(sum(logits[n - 1, ids[n]] for n in range(len(asked), len(ids))))
    return logprobs[0] - logprobs[1]


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_the_loss_is_dpos_against_the_start_even_once_that_is_gone(lora_rank, tmp_path):
    start = shutil.copytree(FIXTURES / "gpt2", tmp_path / "start")
    path = write(tmp_path / "a.jsonl", ROWS)
    settings = {"model.pretrained": start, "model.lora_rank": lora_rank, "tuning.beta": 0.3}
    settings |= {"data.train": path, "data.valid": path, "train.batch_tokens": 256}
    settings |= {"train.steps": 4, "train.log_every": 1, "optimizer.learning_rate": 0.003}
    tuned = tj.train("preference", tmp_path / "run", settings | {"decode.max_new_tokens": 2})
    assert tuned.metrics[0]["loss"] == pytest.approx(math.log(2), abs=1e-5)
    assert not [name for name in tiny.state_bits(tuned) if "reference" in name]

    shutil.rmtree(start)
    new, old = tj.load(tuned), tj.load(FIXTURES / "gpt2")
    gaps = np.array([[gap(x.model, old.tokenizer, p) for p in PROMPTS] for x in (new, old)])
    margins = 0.3 * (gaps[0] - gaps[1])
    expected = {
        "examples": 6,
        "loss": np.log1p(np.exp(-margins)).mean(),
        "accuracy": 1,
        "logprob_accuracy": np.mean(gaps[0] > 0),
        "margin": margins.mean(),
    }
    assert tuned.scores == pytest.approx(expected | {"step": 4}, abs=1e-4)
    assert new.evaluate() == pytest.approx(expected, abs=1e-4)


def test_with_a_template_all_that_follows_the_prompt_has_weight(tmp_path):
    turns = [{"role": "user", "content": "we"}, NO, {"role": "user", "content": "go"}]
    path = write(tmp_path / "a.jsonl", [{"prompt": turns, "chosen": "a cat", "rejected": "a mat"}])
    settings = {"model.pretrained": FIXTURES / "llama-3", "data.train": path, "data.valid": path}
    experiment = tj.prepare("preference", settings)
    batch, tokenizer = next(experiment.batches()), experiment.tokenizer
    for side, answer in (("", "a cat"), ("rejected_", "a mat")):
        whole = f"<s>user we</s><s>assistant no</s><s>user go</s><s>assistant {answer}</s>"
        targets, weights = (
            batch[side + x][batch[f"{side}segments"] > 0] for x in ("targets", "weights")
        )
        expected = tokenizer.encode_marked(whole)[1:]
        assert targets.tolist()[: len(expected)] == expected
        assert "we" not in (learned := tokenizer.decode(targets[weights > 0]))
        assert answer in learned


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": USER["content"], "chosen": "yes", "rejected": "no"},
        {
            "instruction": "Go?",
            "input": "now",
            "output": "Well.",
            "rejected": "no",
            "chosen": "yes",
        },
        {"prompt": [USER], "chosen": [YES], "rejected": [NO]},
        {"prompt": json.dumps([USER]), "chosen": YES, "rejected": NO},
        {"prompt": USER["content"], "chosen": [USER, YES], "rejected": [USER, NO]},
        {"chosen": [USER, YES], "rejected": [USER, NO]},
    ],
)
def test_every_layout_gives_the_same_record(row, tmp_path):
    (record,) = tj.read_all(write(tmp_path / "a.jsonl", [row]), DataConfig(), sources.PREFERENCES)
    assert (json.loads(record.prompt), record.chosen, record.rejected) == ([USER], "yes", "no")


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"chosen": [USER, YES], "rejected": [NO]}, "line 1: chosen and rejected differ before"),
        ({"prompt": [USER, YES], "chosen": "a", "rejected": "b"}, "line 1, turn 3: the role is"),
        ({"chosen": [USER, YES, USER], "rejected": [USER, YES, USER]}, "line 1: chosen and rej"),
        ({"prompt": "Go?", "first": "Yes, we go.", "second": "No."}, "names do not say"),
    ],
)
def test_a_faulty_row_is_refused(row, message, tmp_path):
    with pytest.raises(tj.UserError, match=message):
        tj.read_all(write(tmp_path / "a.jsonl", [row]), DataConfig(), sources.PREFERENCES)


def test_held_out_rows_are_saved_as_they_can_be_read(tmp_path):
    settings = {"data.train": write(tmp_path / "a.jsonl", ROWS)}
    with pytest.raises(tj.UserError, match=r"Add model\.pretrained"):
        tj.prepare("preference", settings)
    experiment = tj.prepare("preference", settings | {"model.pretrained": FIXTURES / "gpt2"})
    saved = tmp_path / "held-out.jsonl"
    saved.write_text(experiment.task.files(experiment.data)[saved.name], "utf-8")
    assert experiment.task.read(str(saved), DataConfig()) == experiment.data.valid != []
