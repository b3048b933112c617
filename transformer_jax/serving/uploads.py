"""An uploaded picture, recording or table, as a temporary file that a task can read."""

import contextlib
import io
import tempfile
from collections.abc import Iterator
from pathlib import Path

from transformer_jax.data.formats import pictures, sound
from transformer_jax.errors import UserError
from transformer_jax.serving.limits import Limits, Refusal
from transformer_jax.tasks.base import Task
from transformer_jax.utils.extras import need

STEREO_SAMPLES_A_SECOND = 2 * 48_000


@contextlib.contextmanager
def saved(content: bytes, task: Task, limits: Limits) -> Iterator[str]:
    """The path of the upload. The client has no say in it, nor in its suffix."""
    if not content:
        raise Refusal(f"The task {task.name} takes a file. Send it as the body of the request.")
    suffixes = getattr(task, "suffixes", (".csv",))
    if suffixes == pictures.SUFFIXES:
        _check_picture(content, limits.pixels)
    elif suffixes == sound.SUFFIXES:
        _check_recording(content, limits.audio_seconds)
    with tempfile.TemporaryDirectory(prefix="transformer-jax-") as folder:
        path = Path(folder, "upload" + suffixes[0])
        path.write_bytes(content)
        try:
            yield str(path)
        except UserError as error:
            raise Refusal(str(error).replace(str(path), "The upload")) from None


def _check_picture(content: bytes, max_pixels: int) -> None:
    """A small file can unpack to gigabytes, so its header is read first."""
    pillow = need("PIL.Image", "vision")
    pillow.init()
    formats = [kind for kind in pictures.FORMATS if kind in pillow.OPEN]
    try:
        width, height = pillow.open(io.BytesIO(content), formats=formats).size
    except pillow.DecompressionBombError:
        width = height = max_pixels
    except (OSError, SyntaxError, ValueError):
        raise Refusal("The body is no readable picture. Send a JPEG or PNG file itself.") from None
    if width * height > max_pixels:
        raise Refusal(f"A picture may have {max_pixels:,} pixels. Scale it down.", 413)


def _check_recording(content: bytes, max_seconds: int) -> None:
    soundfile = need("soundfile", "audio")
    try:
        info = soundfile.info(io.BytesIO(content))
    except soundfile.LibsndfileError:
        raise Refusal("The body is no readable recording. Send a WAV, FLAC or MP3 file.") from None
    if max(info.duration, info.frames * info.channels / STEREO_SAMPLES_A_SECOND) > max_seconds:
        raise Refusal(
            f"A recording may last {max_seconds} seconds, in stereo at up to 48 kHz. Cut it.", 413
        )
