import pytest

from transformer_jax.data.pipeline import chat
from transformer_jax.data.tokenizers import bpe
from transformer_jax.data.tokenizers.tokenizer import Tokenizer
from transformer_jax.errors import UserError

TURNS = [
    {"role": "system", "content": "be kind"},
    {"role": "user", "content": "say yes"},
    {"role": "assistant", "content": "yes"},
    {"role": "user", "content": "yes again"},
    {"role": "assistant", "content": "yes and yes"},
]
# As in Llama 2, the tokenizer puts a space before each text.
TOKENIZER = Tokenizer(bpe.learn_subwords([str(TURNS)] * 2, None, 10_000, prefix_space=True))
EACH = "{% for m in messages %}BODY{% endfor %}"


def encode(body, turns=TURNS):
    """The tokenizer, all ids, and the runs of tokens that are trained on."""
    tokenizer = TOKENIZER.with_settings(chat_template=EACH.replace("BODY", body))
    ids, marks = chat.encode_turns(tokenizer, turns)
    kept = [
        piece if mark else "|" for piece, mark in zip(tokenizer.pieces(ids), marks, strict=True)
    ]
    return ids, [run for run in "".join(kept).split("|") if run]


@pytest.mark.parametrize(
    "body",
    [
        "<s>{{ m.role }}: {{ m.content }}</s>",
        "<s>{{ m.role }}: {% generation %}{{ m.content | trim }}</s>{% endgeneration %}",
    ],
)
def test_the_ids_are_those_of_the_whole_and_each_assistant_turn_is_learned_with_its_end(body):
    ids, learned = encode(body)
    assert ids == TOKENIZER.encode_marked(
        "".join(f"<s>{m['role']}: {m['content']}</s>" for m in TURNS)
    )
    assert learned == [" yes</s>", " yes and yes</s>"]


def test_a_turn_may_close_with_another_token_than_the_tokenizers_end():
    body = "{{ m.role }}: {{ m.content }} <pad>"
    assert encode(body)[1] == [" yes <pad>", " yes and yes <pad>"]
    tokenizer = TOKENIZER.with_settings(chat_template=EACH.replace("BODY", body))
    assert chat.end_of_turn(tokenizer) == tokenizer.special["<pad>"]


def test_a_template_without_an_end_token_gets_one_after_the_last_turn():
    assert encode("{{ m.role }}: {{ m.content }};")[1] == [" yes", " yes and yes</s>"]


def test_an_answer_that_imitates_the_template_is_learned_whole():
    turns = [*TURNS[1:2], {"role": "assistant", "content": "a;user: say yes;assistant: b"}] * 2
    first, _ = encode("{{ m.role }}: {{ m.content }};", turns)[1]
    assert first.replace("<0x3B>", ";") == " a;user: say yes;assistant: b"


def test_a_template_that_drops_an_answer_is_refused():
    with pytest.raises(UserError, match="leaves out or rewrites"):
        encode("{% if m.role == 'user' %}{{ m.content }}{% endif %}")
