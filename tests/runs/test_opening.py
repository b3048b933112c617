import json

import pytest

import transformer_jax as tj
from tests.parity.compare import FIXTURES

TURNS = [{"role": "user", "content": "we go"}, {"role": "assistant", "content": "no"}]
ROWS = {
    "prompt-answer": {"instruction": "we go", "input": "", "output": "no"},
    "conversation": {"messages": TURNS},
    "language-model": {"text": "we go"},
}


@pytest.mark.parametrize("family", ["gpt2", "llama-3"])
@pytest.mark.parametrize("task", ROWS)
def test_a_published_model_is_evaluated_as_the_task_that_suits_the_file(tmp_path, family, task):
    (tmp_path / "a.jsonl").write_text(f"{json.dumps(ROWS[task])}\n" * 2)
    model = tj.load(FIXTURES / family, {"data.test": tmp_path / "a.jsonl"})
    assert model.task.name == task
    if task != "language-model":
        answer = len(model.tokenizer.encode("no"))
        assert 2 * answer <= model.evaluate()["tokens"] <= 2 * (answer + 3)  # with the turn's end
