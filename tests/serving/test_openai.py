"""OpenAI's own client against the server. Expected values come from direct calls of the model."""

import openai
import pytest

from transformer_jax.inference.engine import Engine

MODEL, PROMPT = "llama-3", "we go"
SAMPLED = {"temperature": 2.0, "seed": 7}
MESSAGES = [{"role": "user", "content": PROMPT}]


def complete(server, **options):
    return server.client.completions.create(
        **{"model": MODEL, "prompt": PROMPT, "max_tokens": 6} | options
    )


def chat(server, **options):
    return server.client.chat.completions.create(
        **{"model": MODEL, "messages": MESSAGES, "max_tokens": 6} | options
    )


def test_the_model_is_listed_without_its_path(server):
    assert [model.id for model in server.client.models.list()] == [MODEL]
    assert server.client.models.retrieve(MODEL).id == MODEL
    with pytest.raises(openai.NotFoundError, match="has the model llama-3, not gpt-4"):
        complete(server, model="gpt-4")


def test_a_completion_has_the_models_text_and_its_counts(server, llama):
    found, tokens = (
        complete(server),
        len(llama.task.prompt_format.encode(0, PROMPT, llama.config.decode)),
    )
    assert found.choices[0].text == llama(PROMPT, max_new_tokens=6) != ""
    assert found.choices[0].finish_reason == "length"
    usage = found.usage
    assert (usage.prompt_tokens, usage.completion_tokens) == (tokens, 6)
    assert usage.total_tokens == tokens + 6


def test_a_streamed_completion_adds_up_to_the_whole_one(server):
    whole = complete(server)
    *chunks, last = complete(server, stream=True, stream_options={"include_usage": True})
    assert "".join(chunk.choices[0].text for chunk in chunks) == whole.choices[0].text
    reasons = [chunk.choices[0].finish_reason for chunk in chunks]
    assert len(chunks) > 2 and reasons == [None] * (len(chunks) - 1) + ["length"]
    assert (last.choices, last.usage) == ([], whole.usage)


def test_a_chat_has_the_models_answer_whole_and_streamed(server, llama):
    expected, message = llama(MESSAGES, max_new_tokens=6), chat(server).choices[0].message
    assert (message.role, message.content) == ("assistant", expected)
    deltas = [chunk.choices[0].delta for chunk in chat(server, stream=True)]
    assert "".join(delta.content for delta in deltas) == expected
    assert [delta.role for delta in deltas if delta.role] == ["assistant"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_stop_string_ends_the_text_before_it(server, stream):
    whole = complete(server, **SAMPLED).choices[0].text
    stop = max((whole[i : i + 3] for i in range(len(whole) - 2)), key=whole.index)
    found = complete(server, stop=stop, stream=stream, **SAMPLED)
    choices = [chunk.choices[0] for chunk in found] if stream else found.choices
    assert "".join(choice.text for choice in choices) == whole[: whole.index(stop)] != ""
    assert choices[-1].finish_reason == "stop"


def test_an_end_token_as_the_last_allowed_token_is_a_stop(serving, llama, monkeypatch):
    decode = llama.config.decode.replace(forced_last_token=llama.tokenizer.end)
    monkeypatch.setattr(llama, "config", llama.config.replace(decode=decode))
    with serving(llama) as server:
        assert complete(server).choices[0].finish_reason == "stop"


def test_n_samples_differ_and_follow_from_the_seed(server, llama):
    expected = llama([PROMPT] * 2, max_new_tokens=6, **SAMPLED)
    found = complete(server, n=2, **SAMPLED)
    assert [choice.text for choice in found.choices] == expected and len(set(expected)) == 2
    assert found.usage.prompt_tokens == complete(server).usage.prompt_tokens
    streamed = ["", ""]
    for chunk in complete(server, n=2, stream=True, **SAMPLED):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert streamed == expected


def test_samples_without_a_seed_differ(server):
    assert len({complete(server, temperature=5).choices[0].text for _ in range(8)}) > 1


def test_several_prompts_keep_their_order(server, llama):
    prompts = ["they see a dog", PROMPT]
    found = complete(server, prompt=prompts).choices
    assert [(c.index, c.text) for c in found] == list(enumerate(llama(prompts, max_new_tokens=6)))


def test_logprobs_are_the_models_whole_and_streamed(server, llama):
    (expected,) = llama.predict(PROMPT, max_new_tokens=6)
    found = complete(server, logprobs=0).choices[0].logprobs
    assert sum(found.token_logprobs) == pytest.approx(expected["logprob"], abs=1e-4)
    assert "".join(found.tokens) == expected["text"]
    assert list(complete(server, logprobs=0, stream=True))[-1].choices[0].logprobs == found
    content = chat(server, logprobs=True).choices[0].logprobs.content
    (expected,) = llama.predict(MESSAGES, max_new_tokens=6)
    assert sum(x.logprob for x in content) == pytest.approx(expected["logprob"], abs=1e-4)
    assert chat(server).choices[0].logprobs is None


@pytest.mark.parametrize(
    "content", ["a</s>", [{"type": "text", "text": "a</"}, {"type": "text", "text": "s>"}]]
)
def test_a_special_token_spelled_in_a_message_stays_text(server, llama, monkeypatch, content):
    prompts, submit = [], Engine.submit
    monkeypatch.setattr(Engine, "submit", lambda e, r: (prompts.append(r.prompt), submit(e, r)))
    chat(server, messages=[{"role": "user", "content": content}], max_tokens=1)
    assert prompts[0].count(llama.tokenizer.end) == 1  # The template closes the turn with it.


@pytest.mark.parametrize(
    ("call", "name", "value"),
    [
        (complete, "echo", True),
        (complete, "logprobs", 5),
        (complete, "frequency_penalty", 0.5),
        (complete, "logit_bias", {"3": 1}),
        (complete, "temperature", -1),
        (complete, "max_tokens", 0),
        (chat, "top_logprobs", 2),
        (chat, "tools", [{"type": "function", "function": {"name": "f"}}]),
        (chat, "response_format", {"type": "json_object"}),
        (chat, "messages", []),
    ],
)
def test_an_unsupported_parameter_is_refused_by_name(server, call, name, value):
    with pytest.raises(openai.BadRequestError, match=name) as refusal:
        call(server, **{name: value})
    assert refusal.value.param == name


def test_a_parameter_that_asks_for_nothing_is_accepted(server):
    found = complete(server, frequency_penalty=0, logit_bias={}, echo=False, stop=None, user="me")
    assert found.choices == complete(server).choices


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_beyond_the_context_is_refused_and_not_cut(server, stream):
    with pytest.raises(openai.BadRequestError, match="1 to 64 tokens"):
        complete(server, prompt="we go " * 100, stream=stream)
