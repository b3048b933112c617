"""Reads pictures as upright RGB pixels, and augments them for training."""

import os
import warnings
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import UInt8

from transformer_jax.data.config import DataConfig
from transformer_jax.data.formats import media, sources, tables, tfds
from transformer_jax.data.formats.labels import one_spelling
from transformer_jax.data.io import splits
from transformer_jax.errors import UserError
from transformer_jax.utils.extras import need

SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp"),
    *(".gif", ".tif", ".tiff", ".avif", ".heic"),
)
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "AVIF")
"""Pillow reads more, but some of those by running another program."""
Image = Any
Rgb = UInt8[np.ndarray, "height width 3"]


class Labelled(NamedTuple):
    file: str
    label: str
    digest: str


def open_picture(source: Any) -> Image:
    """Opens a path, a Pillow image or an array as RGB. Transparent pixels become white."""
    pillow, operations = need("PIL.Image", "vision"), need("PIL.ImageOps", "vision")
    name = os.fspath(source) if isinstance(source, str | os.PathLike) else "An input"
    if name.startswith("tfds:"):
        source = tfds.picture(name)[0]
    try:
        if isinstance(source, str | os.PathLike):
            pillow.init()
            supported = [kind for kind in FORMATS if kind in pillow.OPEN]
            quiet = warnings.catch_warnings(
                action="ignore", category=pillow.DecompressionBombWarning
            )
            with quiet, media.opened(name) as file:
                source = pillow.open(file, formats=supported)
                source.load()
        elif not isinstance(source, pillow.Image):
            source = pillow.fromarray(_as_bytes(np.asarray(source)))
        picture = operations.exif_transpose(source)
    except (OSError, SyntaxError, ValueError, TypeError, pillow.DecompressionBombError) as error:
        cause = "" if isinstance(error, pillow.UnidentifiedImageError) else f" ({error})"
        raise UserError(
            f"{name} is no readable picture{cause}. Save it as JPEG or PNG, or remove it."
        ) from None
    if picture.mode.startswith("I"):  # 16 bits of grey, which Pillow would clip to white
        picture = pillow.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
    if picture.has_transparency_data:
        picture = pillow.alpha_composite(
            pillow.new("RGBA", picture.size, "white"), picture.convert("RGBA")
        )
    return picture.convert("RGB")


def _as_bytes(array: np.ndarray) -> np.ndarray:
    if array.dtype != np.uint8:
        raise TypeError(f"an array must be of uint8, not {array.dtype}")
    return array[..., 0] if array.shape[2:] == (1,) else array


def square(
    picture: Image, side: int, method: int, rng: np.random.Generator | None, augment: str
) -> Rgb:
    """Resizes a picture. With `rng`, it first crops at random, keeping 70% or more of each side."""
    size, box = np.array(picture.size), None
    if rng is not None and augment != "none":
        crop = size * rng.uniform(0.7, 1, 2)
        corner = (size - crop) * rng.random(2)
        box = *corner, *np.minimum(corner + crop, size)
    pixels = np.asarray(picture.resize((side, side), method, box))
    return pixels[:, ::-1] if flips(rng, augment) else pixels


def flips(rng: np.random.Generator | None, augment: str) -> bool:
    return rng is not None and "flip" in augment and rng.random() < 0.5


def read_labelled(spec: str, config: DataConfig) -> list[Labelled]:
    """Reads a folder or archive of class folders, a table of files and labels, or TFDS."""
    if spec.startswith("tfds:"):
        names = [f"{spec}#{number}" for number in range(tfds.open_split(spec)[2])]
        examples = ((name, *tfds.picture(name)) for name in names)
        return [Labelled(name, label, media.digest(x.tobytes())) for name, x, label in examples]
    found = splits.data_files(spec, config)
    if all(file.suffix in tables.TABLE_SUFFIXES for file in found):
        rows = media.with_paths(sources.read_located(spec, config, ("file", "label")))
    else:
        paths = media.find(spec, SUFFIXES, found)
        rows = _by_folder(spec, paths)
    labels = one_spelling([label for _, label in rows])
    paths = [path for path, _ in rows]
    digests = media.in_parallel(lambda path: checked(path)[0], paths)
    return list(map(Labelled, paths, labels, digests))


def checked(file: str) -> tuple[str, tuple[int, int]]:
    """Decodes a picture, so that damage shows before training. Returns its digest and size."""
    picture = open_picture(file)
    return media.digest(picture.tobytes()), picture.size


def _by_folder(spec: str, paths: list[str]) -> list[tuple[str, str]]:
    parts = [path.split("/") for path in paths]
    # The classes are the first folders in which the paths differ.
    depth = next(
        (n for n, names in enumerate(zip(*parts, strict=False)) if len(set(names)) > 1), None
    )
    if depth is None or all(len(components) == depth + 1 for components in parts):
        return [(path, components[-2]) for path, components in zip(paths, parts, strict=True)]
    if loose := [
        path for path, components in zip(paths, parts, strict=True) if len(components) == depth + 1
    ]:
        raise UserError(f"{loose[0]} is in no class's folder. Move it into one, or remove it.")
    named = (splits.SPLIT_NAME.fullmatch(components[depth].lower()) for components in parts)
    if {bool(split["train"]) for split in named if split} == {True, False}:
        raise UserError(f"{spec} has folders for splits, and not for classes. Name one of those.")
    return [(path, components[depth]) for path, components in zip(paths, parts, strict=True)]
