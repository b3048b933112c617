import shutil

import numpy as np
import pytest
import soundfile
from safetensors.numpy import load_file, save_file

import transformer_jax as tj
from tests.parity.compare import MEDIA
from transformer_jax.tasks.speech import no_speech
from transformer_jax.tasks.speech.speech_recognition import error_rates

PITCHES = {"lo": 300, "hi": 3000}


def tone(word, samples):
    return 0.3 * np.sin(2 * np.pi * PITCHES[word] * np.arange(samples) / 16_000)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder, rows = tmp_path_factory.mktemp("speech"), ["file,text"]
    for number, word in enumerate([*PITCHES] * 8):
        soundfile.write(folder / f"{number}.wav", tone(word, 8000 + 400 * number), 16_000)
        rows.append(f"{number}.wav,{word}")
    (folder / "all.csv").write_text("\n".join(rows))
    settings = {"data.train": folder / "all.csv", "model.pretrained": MEDIA / "whisper"}
    return tj.train(
        "speech-recognition",
        folder / "run",
        settings | {"train.steps": 150, "optimizer.learning_rate": 0.01},
    )


def test_fine_tuning_learns_the_words_and_a_long_recording_is_read_piece_by_piece(trained):
    transcribe = tj.load(trained)
    assert transcribe.evaluate()["wer"] == 0
    long = np.concatenate(
        [part for word in ("hi", "lo", "hi") for part in (tone(word, 11_000), np.zeros(3300))]
    )
    assert transcribe(long) == "hilohi"
    assert transcribe(np.zeros(40_000)) == ""
    cross = transcribe.attention(long[:8000]).views[-1]
    assert cross.keys[:2] == ["0.0 s", "0.2 s"]
    np.testing.assert_allclose(cross.weights.sum(axis=-1), 1, atol=1e-5)


@pytest.mark.parametrize(("language", "token"), [("en", 29), ("de", 30)])
def test_the_language_is_that_of_the_likelier_token_unless_the_user_names_one(
    language, token, tmp_path
):
    """The ids are those of the fixture's generation_config.json."""
    folder = shutil.copytree(MEDIA / "whisper", tmp_path / "whisper")
    weights = load_file(folder / "model.safetensors")
    # The decoder now always outputs a vector of ones, so a logit is the sum of a token's vector.
    weights["model.decoder.layer_norm.weight"][:] = 0
    weights["model.decoder.layer_norm.bias"][:] = 1
    weights["model.decoder.embed_tokens.weight"][token] = 10
    save_file(weights, folder / "model.safetensors")
    transcribe, other = tj.load(folder), {"en": "de", "de": "en"}[language]
    assert transcribe.predict(tone("lo", 8000))[0]["language"] == language
    assert transcribe.predict(tone("lo", 8000), language=other)[0]["language"] == other


def test_a_long_recording_is_scored_but_not_trained_on_and_a_language_must_be_known(
    trained, tmp_path
):
    for name in ("a", "b"):
        soundfile.write(tmp_path / f"{name}.flac", tone("lo", 20_000 + ord(name)), 16_000)
    (tmp_path / "long.txt").write_text("a LO LO\nb LO LO\n")
    assert tj.evaluate(trained, {"data.test": tmp_path / "long.txt"})["examples"] == 2
    with pytest.raises(tj.UserError, match=r"\.flac is over 1 seconds"):
        tj.prepare(
            "speech-recognition",
            {"data.train": tmp_path / "long.txt", "model.pretrained": trained.path},
        )
    with pytest.raises(tj.UserError, match=r"no decode\.language=fr"):
        tj.load(trained)(tmp_path / "a.flac", language="fr")


def test_the_error_rate_ignores_case_and_punctuation():
    assert error_rates(["IT'S A RED BALL", "GO"], ["It’s a ball, too.", "Go!"])["wer"] == 2 / 5


def test_a_script_without_spaces_has_its_characters_for_words():
    assert error_rates(["今天下雨"], ["今天下雪"])["wer"] == 1 / 4


def test_text_is_dropped_only_where_whisper_doubts_the_speech_and_something_confirms_it():
    noise = np.random.default_rng(0).normal(0, 0.01, 48_000)
    burst = noise + np.pad(tone("lo", 4000), 22_000)
    assert no_speech.is_doubtful(noise, 0.4)
    assert not no_speech.is_doubtful(burst, 0.4)
    assert not no_speech.is_doubtful(burst[22_000:26_000], 0.9)  # one short word
    assert no_speech.is_invented(noise, "Thank you.", lambda: -0.1)
    assert no_speech.is_invented(burst, "you", lambda: -1.5)
    assert no_speech.is_invented(burst, "la " * 50, lambda: -0.1)
    assert not no_speech.is_invented(burst, "Hello.", lambda: -0.5)


@pytest.mark.hub
def test_whisper_writes_nothing_for_noise():
    noises = [np.random.default_rng(0).normal(0, level, 80_000) for level in (0.002, 0.01)]
    assert tj.load("openai/whisper-tiny")(noises) == ["", ""]
