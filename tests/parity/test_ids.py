"""The ids that published models are given, beside those of transformers' tokenizers."""

import itertools
import json

import numpy as np
import pytest

import transformer_jax as tj
from tests.parity.compare import reference
from transformer_jax.data.pipeline import token_stream
from transformer_jax.pretrained.checkpoint import Checkpoint

pytestmark = pytest.mark.parity

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROLES = {"human": "user", "gpt": "assistant"}


def conversation_of(row):
    if "conversations" in row:
        return [{"role": ROLES[t["from"]], "content": t["value"]} for t in row["conversations"]]
    prompt = "\n\n".join(filter(None, [row["instruction"], row["input"]]))
    return [{"role": "user", "content": prompt}, {"role": "assistant", "content": row["output"]}]


@pytest.mark.parametrize(
    "name", ["instructions/instruction-data.json", "conversations/dummy_conversation.json"]
)
def test_every_row_is_trained_on_as_apply_chat_template_encodes_it(real_data, name):
    path = real_data / name
    conversations = list(map(conversation_of, json.loads(path.read_text("utf-8"))))
    settings = {"model.pretrained": CHAT_MODEL, "data.train": path, "train.epochs": 1}
    experiment = tj.prepare("language-model", settings)
    valid = experiment.task.batches(experiment.data.valid, experiment.config.train.batch)
    found = []
    for batch in [*experiment.batches(), *map(valid.get, range(valid.per_epoch))]:
        for row, segments in enumerate(batch["segments"]):
            for own in (segments == number for number in range(1, segments.max() + 1)):
                inputs, targets, weights = (
                    batch[k][row][own] for k in ("inputs", "targets", "weights")
                )
                learned = "".join(
                    experiment.tokenizer.decode(part) + "|"
                    for part in np.split(
                        targets[weights > 0],
                        np.flatnonzero(targets[weights > 0] == experiment.tokenizer.end) + 1,
                    )[:-1]
                )
                found.append(([int(inputs[0]), *targets.tolist()], learned))
    answers = [
        "".join(m["content"] + "|" for m in c if m["role"] == "assistant") for c in conversations
    ]
    expected = reference("chat_ids", place=CHAT_MODEL, conversations=conversations)
    assert sorted(found) == sorted(zip(expected, answers, strict=True))


@pytest.mark.parametrize("name", ["openai-community/gpt2", CHAT_MODEL, "google-t5/t5-small"])
def test_a_long_document_with_special_tokens_gets_transformers_ids(real_data, name):
    text = (real_data / "tinyshakespeare/input.txt").read_text()[:400_000]
    text = text.replace("MENENIUS", "<|endoftext|>\n<|im_start|> <extra_id_0>").replace("?", "</s>")
    ids = token_stream.encode_document(Checkpoint(name).tokenizer, text.splitlines(keepends=True))
    assert [list(itertools.chain(*ids))] == reference("text_ids", place=name, texts=[text])
