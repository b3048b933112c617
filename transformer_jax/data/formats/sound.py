"""Reads recordings at 16 kHz, and computes Whisper's log-mel spectrogram."""

import functools
import os
from collections.abc import Iterator
from itertools import count, takewhile
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from transformer_jax.data.config import DataConfig
from transformer_jax.data.formats import media, sources
from transformer_jax.data.formats.columns import parse_columns
from transformer_jax.data.formats.records import RecordReader
from transformer_jax.data.io import splits
from transformer_jax.errors import UserError
from transformer_jax.utils.extras import need

SUFFIXES = (".wav", ".flac", ".mp3", ".ogg", ".opus", ".aiff", ".m4a")
RATE, HOP, FRAME = 16_000, 160, 400
FIELDS = ("file", "text")
MOST_HOURS, HIGHEST_RATE = 6, 768_000
Samples = Float[np.ndarray, "samples"]


class Spoken(NamedTuple):
    file: str
    text: str
    samples: int
    digest: str


def open_sound(source: Any) -> Samples:
    """Opens a path, or an array of floats at 16 kHz, as mono samples."""
    if not isinstance(source, str | os.PathLike):
        if np.ndim(source) != 1 or np.asarray(source).dtype.kind != "f":
            raise UserError("Give a recording as a path, or as one channel of floats at 16 kHz.")
        return np.asarray(source, np.float32)
    from scipy.signal import resample_poly

    soundfile, name = need("soundfile", "audio"), os.fspath(source)
    try:
        with media.opened(source) as file, soundfile.SoundFile(file) as sound:
            if sound.frames > MOST_HOURS * 3600 * (rate := sound.samplerate):
                raise UserError(f"{name} is over {MOST_HOURS} hours long. Cut it into parts.")
            if rate > HIGHEST_RATE:
                raise UserError(f"{name} has over {HIGHEST_RATE:,} samples a second. Resample it.")
            blocks = (sound.read(2**20, "float32", always_2d=True) for _ in count())
            mono = np.concatenate(
                [np.zeros(0, np.float32), *(x.mean(axis=1) for x in takewhile(len, blocks))]
            )
    except soundfile.LibsndfileError as error:
        raise UserError(
            f"{name} is not a recording that can be read ({error.error_string.rstrip('.')}). "
            "Save it as WAV, FLAC or MP3, or remove it."
        ) from None
    return np.asarray(resample_poly(mono, RATE, rate) if len(mono) else mono, np.float32)


def chunks(samples: Samples, most: int) -> Iterator[Samples]:
    """Yields chunks of at most `most` samples, each cut at the quietest 0.2 s of its last third."""
    pause = RATE // 5
    while len(samples) > most:
        energy = np.cumsum(samples[2 * most // 3 : most].astype(np.float64) ** 2)
        cut = 2 * most // 3 + pause // 2 + int(np.argmin(energy[pause:] - energy[:-pause]))
        yield samples[:cut]
        samples = samples[cut:]
    yield samples


def log_mel(samples: Samples, frames: int, bins: int) -> Float[np.ndarray, "frames bins"]:
    """The log-mel spectrogram, padded with silence to `frames`.

    It keeps the 80 dB below the loudest value, scaled to about ±1.
    """
    padded = np.pad(np.pad(samples, (0, frames * HOP - len(samples))), FRAME // 2, "reflect")
    windows = np.lib.stride_tricks.sliding_window_view(padded, FRAME)[::HOP][:frames]
    power = np.abs(np.fft.rfft(windows * np.hanning(FRAME + 1)[:-1])) ** 2
    levels = np.log10(np.maximum(power @ _mel_filters(bins), 1e-10))
    return np.asarray(np.maximum(levels, levels.max() - 8) / 4 + 1, np.float32)


@functools.cache
def _mel_filters(bins: int) -> Float[np.ndarray, "frequencies bins"]:
    """Triangular filters of equal area on Slaney's scale: linear to 1 kHz, then logarithmic."""
    growth = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(RATE / 2000) / growth, bins + 2)
    edges = np.where(mels < 15, mels * 200 / 3, 1000 * np.exp((mels - 15) * growth))
    hertz = np.fft.rfftfreq(FRAME, 1 / RATE)
    triangles = [np.interp(hertz, edges[n : n + 3], [0, 1, 0]) for n in range(bins)]
    return np.asarray(np.transpose(triangles) * 2 / (edges[2:] - edges[:-2]))


def read_spoken(spec: str, config: DataConfig) -> list[Spoken]:
    """Reads a table of files and texts, or LibriSpeech's lines of a file's stem and its text."""
    rows: list[tuple[str, str]] = []
    reader = RecordReader(FIELDS, parse_columns(config.columns, FIELDS))
    for table in splits.data_files(spec, config):
        is_text = table.suffix == ".txt"
        lines = (
            [x.strip() for x in table.table_lines(config.encoding) if x.strip()] if is_text else []
        )
        if not lines or "\t" in lines[0]:
            opened = reader.open(table, config.encoding)
            rows += media.with_paths(sources.locate(table.name, [opened], reader))
            continue
        for stem, _, text in (line.partition(" ") for line in lines):
            paths = [media.beside(table.name, stem + suffix) for suffix in ("", *SUFFIXES)]
            rows.append((next(filter(os.path.isfile, paths), paths[0]), text))

    def spoken(row: tuple[str, str]) -> Spoken:
        samples = open_sound(row[0])
        return Spoken(*row, len(samples), media.digest(samples.tobytes()))

    return media.in_parallel(spoken, rows)
