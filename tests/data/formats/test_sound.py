import numpy as np
import pytest
import soundfile

import transformer_jax as tj
from transformer_jax.data.formats import sound


def tone(rate):
    return 0.4 * np.sin(2 * np.pi * 440 * np.arange(rate) / rate)


@pytest.mark.parametrize(
    ("name", "rate", "channels"), [("a.WAV", 8000, 1), ("a.flac", 96_000, 6), ("a.mp3", 44_100, 2)]
)
def test_any_format_rate_and_channel_count_gives_the_same_samples(name, rate, channels, tmp_path):
    soundfile.write(tmp_path / name, np.tile(tone(rate)[:, None], channels), rate)
    found = sound.open_sound(tmp_path / name)
    np.testing.assert_allclose(found[1000:-1000], tone(16_000)[1000:-1000], atol=0.02)


def test_a_long_recording_is_cut_in_its_pauses_and_nothing_is_lost():
    samples = np.tile(np.concatenate([tone(16_000)] * 4 + [np.zeros(8000)]), 3)
    parts = list(sound.chunks(samples, 80_000))
    assert np.array_equal(np.concatenate(parts), samples)
    assert [(len(part) <= 80_000, part[-100:].any()) for part in parts] == [(True, False)] * 3


def test_an_unreadable_recording_is_named(tmp_path):
    (tmp_path / "a.wav").write_text("no sound")
    with pytest.raises(tj.UserError, match=r"a\.wav is not a recording"):
        sound.open_sound(tmp_path / "a.wav")
