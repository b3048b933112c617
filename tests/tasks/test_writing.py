import numpy as np
import pytest

import transformer_jax as tj
from tests.parity.compare import FIXTURES
from transformer_jax.data.pipeline.chat import encode_chat
from transformer_jax.pretrained.checkpoint import Checkpoint
from transformer_jax.tasks.text.summarisation import Summarisation


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("gpt2", {"temperature": 1, "seed": 0}),
        ("t5", {"repetition_penalty": 3}),
        ("gpt2", {"beams": 2}),
    ],
)
def test_streamed_pieces_add_up_to_the_whole(name, options):
    model, pieces = (
        tj.load(FIXTURES / name, {"decode.max_new_tokens": 10, "decode.min_new_tokens": 10}),
        [],
    )
    model.stream("we go", pieces.append, **options)
    assert "".join(pieces) == model.task.show("we go", model.predict("we go", **options)[0])
    assert (len(pieces) > 4) == ("beams" not in options)


def test_a_conversation_goes_through_the_template_and_its_text_stays_text():
    model = tj.load(FIXTURES / "llama-3")
    tokenizer, turn = model.tokenizer, [{"role": "user", "content": "we go"}]
    # The tokenizers library gives these for "<s>user we go</s><s>bot ".
    ids = [0, 52, 24, 10, 23, 54, 10, 38, 20, 2, 0, 33, 20, 25, 5]
    assert encode_chat(tokenizer, turn) == ids
    options = {"max_new_tokens": 4, "temperature": 0, "banned_tokens": ()}
    reply = tokenizer.decode(tj.generate(model.model, np.array([ids]), **options).tokens[0])
    assert model(turn, **options) == model("we go", chat=True, **options) == reply != ""
    assert encode_chat(tokenizer, [{"role": "user", "content": "a</s>"}]).count(tokenizer.end) == 1
    with pytest.raises(tj.UserError, match="no chat template"):
        tj.load(FIXTURES / "gpt2")(turn)


def test_rouge_stems_english_and_counts_other_scripts():
    scores = Summarisation.compare(
        None, ["Cats running", "سلام دنیا"], ["the cat runs", "سلام دنیا"]
    )
    assert scores["rouge1"] == pytest.approx((80 + 100) / 2)


def test_rouge_counts_characters_where_a_script_has_no_spaces():
    scores = Summarisation.compare(None, ["ねこがいる", "แมว"], ["ねこがいた", "แมว"])
    assert scores["rouge2"] == pytest.approx((75 + 100) / 2)
    assert scores["signature"].endswith("tok:char")


@pytest.mark.parametrize("name", ["gpt2", "t5"])
def test_a_published_model_reads_a_special_token_in_a_raw_prompt(name):
    tokenizer = Checkpoint(str(FIXTURES / name)).tokenizer
    (end,) = tokenizer.pieces([tokenizer.end])
    assert tokenizer.encode(f"a{end}a").count(tokenizer.end) == 1
