import json
import shutil

import numpy as np
import pytest

import transformer_jax as tj
from tests import tiny
from tests.parity.compare import FIXTURES


def turns(*texts):
    return [{"role": ("user", "assistant")[i % 2], "content": t} for i, t in enumerate(texts)]


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def test_every_assistant_turn_has_weight_and_nothing_else(tmp_path):
    rows = [{"messages": turns("hi", "hello", "bye", "so long")}, {"messages": turns("a", "b")}]
    path = write(tmp_path / "a.jsonl", rows)
    experiment = tj.prepare("language-model", {"data.train": path, "data.valid": path})
    batch, tokenizer = next(experiment.batches()), experiment.tokenizer
    learned = "".join(tokenizer.pieces(batch["targets"][batch["weights"] > 0]))
    assert sorted(learned.split("</s>")) == ["", "b", "hello", "so long"]


def test_a_model_from_scratch_learns_to_answer_from_the_earlier_turns(tmp_path):
    talks = [turns(word, "ok", "which", word) for word in ("up", "left")]
    path = write(tmp_path / "a.jsonl", [{"messages": talk} for talk in talks] * 20)
    changes = {"data.valid": path, "train.steps": 100, "model.dropout": 0, "model.width": 32}
    model = tj.load(tiny.train("language-model", tmp_path / "run", path, changes))
    assert model([talk[:3] for talk in talks], temperature=0) == ["up", "left"]
    assert model("up", temperature=0) == "ok"


def test_held_out_conversations_are_saved_as_they_can_be_read(tmp_path):
    path = write(tmp_path / "a.jsonl", [{"messages": turns(f"say {i}", "é")} for i in range(40)])
    experiment = tj.prepare("language-model", {"data.train": path})
    saved = tmp_path / "held-out.jsonl"
    saved.write_text(experiment.task.files(experiment.data)[saved.name], "utf-8")
    assert len(experiment.data.valid) == 2
    assert experiment.task.read(str(saved), experiment.config.data) == experiment.data.valid


def test_the_default_context_grows_to_hold_long_answers(tmp_path):
    rows = [{"prompt": f"count {n}", "answer": "x " * 10 * n} for n in range(1, 21)]
    settings = {"data.train": write(tmp_path / "a.jsonl", rows), "train.epochs": 1}
    experiment = tj.prepare("language-model", settings)
    trained = sum(batch["segments"].max(axis=1).sum() for batch in experiment.batches())
    assert (experiment.config.model.context, trained + len(experiment.data.valid)) == (256, 20)


def test_a_published_model_without_a_template_gets_one_and_packs_its_conversations(tmp_path):
    rows = [{"messages": turns("we", "go", "a", "cat")}, {"messages": turns("a", "mat")}] * 4
    path = write(tmp_path / "a.jsonl", rows)
    settings = {
        "model.pretrained": FIXTURES / "llama-linear",
        "data.train": path,
        "data.valid": path,
    }
    shutil.copytree(settings["model.pretrained"], start := tmp_path / "start")
    config = json.loads((start / "tokenizer_config.json").read_text()) | {"chat_template": None}
    (start / "tokenizer_config.json").write_text(json.dumps(config))
    experiment = tj.prepare("language-model", settings | {"model.pretrained": start})
    batch, tokenizer = next(experiment.batches()), experiment.tokenizer
    assert batch["segments"].max() > 1
    assert np.sum(batch["targets"][batch["weights"] > 0] == tokenizer.end) == 4 * 3
    assert "assistant" in tokenizer.settings["chat_template"]


@pytest.mark.parametrize(
    ("roles", "message"),
    [
        ("assistant user assistant", "turn 1: the role is assistant, where it is the user's"),
        ("system user user assistant", "turn 3: the role is user, where it is the assistant's"),
        ("user assistant system user assistant", "turn 3: the role is system"),
    ],
)
def test_a_broken_order_of_roles_is_named_unless_any_is_allowed(roles, message, tmp_path):
    broken = [{"role": role, "content": "a"} for role in roles.split()]
    path = write(tmp_path / "a.jsonl", [{"messages": turns("b", "c")}, {"messages": broken}])
    settings = {"data.train": path, "data.role_order": "any"}
    assert tj.prepare("language-model", settings).config.task == "conversation"
    with pytest.raises(tj.UserError, match=rf"a\.jsonl, line 2, {message}.*data\.role_order=any"):
        tj.prepare("language-model", {"data.train": path})
