"""The rules by which `model.size` chooses a run's settings. docs/sizing.md has their evidence.

They hold for language models and translators alike. A translator's tokens are its targets'.
"""

import math
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

from transformer_jax.data.pipeline.survey import DataSize
from transformer_jax.data.tokenizers import bpe
from transformer_jax.hardware import devices
from transformer_jax.hardware.devices import Device
from transformer_jax.models.config import ModelConfig

LENGTH = ("train.steps", "train.epochs", "train.tokens", "train.minutes")
BATCH = ("train.batch_size", "train.batch_tokens")
CHOSEN = (
    *("data.vocabulary", "model.width", "model.layers", "model.decoder_layers", "model.heads"),
    *("model.kv_heads", "model.head_size", "model.feed_forward", "model.context", "model.dropout"),
    *LENGTH,
    *BATCH,
    *("model.r_drop", "train.average", "optimizer.learning_rate", "optimizer.muon_ratio"),
    *("optimizer.weight_decay", "optimizer.warmup", "decode.length_penalty"),
)
READ = (
    *CHOSEN,
    "model.size",
    "model.vocabulary",
    "model.gated",
    "model.tie_embeddings",
    "mesh.tensor",
    "model.experts",
    "model.active_experts",
)
"""The numbers and switches that the rules go by, where they are given."""
WIDTHS = (*range(64, 256, 32), *range(256, 1024, 64), *range(1024, 8193, 256))
MOST_EPOCHS = 30
R_DROP = 1.5
TARGET_TOKENS = 24
"""Of a usual sentence."""
USEFUL_EPOCHS = 10
"""Later passes bring little that is new, so their time is better spent on a larger model."""
PARAMETERS_A_DATA_TOKEN = 10
"""A model larger than this many times its data only learns the data by heart sooner."""
SMALL_MODEL = 800_000
"""However little data there is, `auto` may take this many parameters."""


class Machine(NamedTuple):
    flops: float
    """The rate of all devices together in training."""
    minutes: float
    """How long a run should take, if nothing else says."""
    least_batch: int
    """The tokens that keep the devices busy."""


LAPTOP = Machine(2e11, 15, 1024)
SMALL_CORPUS = DataSize(1e6, 8e6, 100)
"""Until the data is read, `auto` assumes this corpus on a laptop."""
ENDLESS_CORPUS = DataSize(math.inf, 1e10, 100)


def machine_of(device: Device, count: int) -> Machine:
    """By nominal rates rather than a timing, so that one machine always gets the same choice."""
    if device.platform == "cpu":
        core = 1.6e11 if devices.cpu_multiplies_bfloat16() else 1.15e11
        return LAPTOP._replace(flops=core * devices.cpu_cores() ** 0.8)
    return Machine(0.3e12 * (device.teraflops or 100) * count, 60, 8192 * count)


def tokens_for(parameters: float) -> float:
    """The run that suits a model: Chinchilla's 20 tokens a parameter at a billion, fewer below."""
    return float(20 * parameters * min(parameters / 1e9, 1) ** 0.28)


def choose(
    fixed: Mapping[str, Any],
    keys: Collection[str],
    data: DataSize,
    machine: Machine,
    *,
    has_encoder: bool,
) -> dict[str, Any]:
    """A value for each of `keys`, to suit the other settings, which are `fixed`."""
    run = _Run(fixed, data, machine, has_encoder)
    shape = run.best_shape()
    r_drop = fixed.get("model.r_drop", R_DROP * run.has_time_to_spare(shape))
    tokens = run.tokens(shape, passes=2 if r_drop else 1)
    batch = run.batch(min(tokens, USEFUL_EPOCHS * data.tokens), shape)
    epochs, steps, scale = tokens / data.tokens, tokens / batch, min(128 / shape["model.width"], 2)
    # Nothing need hold a model back in the first few passes, and each doubling needs as much more.
    repetition = max(math.log2(max(epochs, 1) / 3.5), 0)
    dropout, most_decay = (0.075, 0.15) if has_encoder else (0.085, 0.4)
    is_muon = fixed.get("optimizer.name") == "muon"
    haste = min(max(6000 / steps, 1) ** 0.5, 2)  # A short run must get as far in fewer steps.
    rate = _rounded(0.006 * scale**0.5 * haste if is_muon else 0.002 * scale**0.6)
    muon_ratio = _rounded(2.5 / scale**0.5)
    # Weight decay forgets at the matrices' rate. It should forget once a pass, within bounds.
    decay = min(max(epochs, 1), 12) / (steps * rate * (muon_ratio if is_muon else 1))
    values = shape | {
        "model.dropout": round(min(dropout * repetition, 0.35), 2),
        "model.r_drop": r_drop,
        "train.epochs": _rounded(epochs) if math.isfinite(data.tokens) else None,
        "train.tokens": None if math.isfinite(data.tokens) else int(_rounded(tokens)),
        "train.batch_tokens": batch,
        "train.average": _rounded_decay(20 / steps) if repetition > 1 else 0.0,
        "optimizer.learning_rate": rate,
        "optimizer.muon_ratio": muon_ratio,
        "optimizer.weight_decay": _rounded(min(decay, most_decay)),
        "optimizer.warmup": int(min(max(_rounded(steps / 50), 50), 2000)),
        "decode.length_penalty": _length_penalty(data) if has_encoder else 1.0,
    }
    return {key: values.get(key) for key in keys}


def has_effect(key: str, value: Any) -> bool:
    """Whether a choice is worth printing: a dropout of 0 or a length penalty of 1 is not."""
    return bool(value) and (key, value) != ("decode.length_penalty", 1)


class _Run(NamedTuple):
    fixed: Mapping[str, Any]
    data: DataSize
    machine: Machine
    has_encoder: bool

    def best_shape(self) -> dict[str, Any]:
        """The shape nearest to a given size, or else the largest that the run can train well."""
        shapes = list(self._shapes())
        if (size := self.fixed["model.size"]) != "auto":

            def error(shape: dict[str, Any]) -> float:
                return abs(math.log(self.parameters(shape) / size))

            shape = min(shapes, key=error)
            changes = (0,) if "model.layers" in self.fixed else (0, -1, 1)
            depths = (max(shape["model.layers"] + change, 1) for change in changes)
            return min((shape | {"model.layers": layers} for layers in depths), key=error)
        most = max(PARAMETERS_A_DATA_TOKEN * self.data.tokens, SMALL_MODEL)
        enough = USEFUL_EPOCHS * self.data.tokens if self._is_timed else math.inf

        def distance(shape: dict[str, Any]) -> float:
            parameters = self.parameters(shape)
            needed = min(tokens_for(parameters), enough)
            too_short = math.log(needed / self._affordable_tokens(shape))
            return abs(max(too_short / 2, math.log(parameters / most)))

        return min(shapes, key=distance)

    def _shapes(self) -> Iterator[dict[str, Any]]:
        """Depth grows more slowly than width, and a translator's decoder is the shallower stack."""
        fixed, groups = self.fixed, self.fixed.get("mesh.tensor") or 1
        groups = math.lcm(groups, fixed.get("model.kv_heads") or 1)
        multiple = 2 * (fixed.get("model.heads") or groups)
        widths = sorted({width + -width % multiple for width in WIDTHS})
        for width in [fixed["model.width"]] if "model.width" in fixed else widths:
            layers = round(
                3 * (width / 128) ** 0.5 if self.has_encoder else 4 * (width / 128) ** 0.6
            )
            head_dim = 32 if width < 256 else 64 if width <= 2048 else 128
            heads = [n for n in range(groups, width, groups) if width % (2 * n) == 0] or [1]
            has_own_depth = self.has_encoder and "model.layers" not in fixed
            shape = {
                "data.vocabulary": self._vocabulary(width),
                "model.width": width,
                "model.layers": layers,
                "model.decoder_layers": round(2 / 3 * layers) if has_own_depth else None,
                "model.heads": min(heads, key=lambda n, w=width / head_dim: abs(math.log(n / w))),  # type: ignore[misc]
                "model.context": 256 if self.has_encoder else _context(width),
            }
            yield shape | {key: fixed[key] for key in shape if key in fixed}

    def _vocabulary(self, width: int) -> int | None:
        """The tokenizer's own rule, unless that table would dwarf the blocks."""
        most = max(48 * width, bpe.usual_size(0, self.data.alphabet) + 2000)
        is_learned = self.fixed.get("data.units") != "characters" and not self.fixed.get(
            "data.tokenizer"
        )
        return most if is_learned and most < self._usual_vocabulary else None

    @property
    def _usual_vocabulary(self) -> int:
        characters = 0 if self.fixed.get("data.units") == "characters" else self.data.characters
        return bpe.usual_size(characters, self.data.alphabet)

    def parameters(self, shape: Mapping[str, Any]) -> int:
        """Of the matrices that a token passes through, and of the tables of token vectors."""
        width, layers = shape["model.width"], shape["model.layers"]
        inner = self.fixed.get("model.feed_forward") or 4 * width
        attention, feed_forward = (
            4 * width**2,
            (3 if self.fixed.get("model.gated") else 2) * width * inner,
        )
        if self.fixed.get("model.experts"):
            feed_forward *= self.fixed.get("model.active_experts") or ModelConfig().active_experts
        decoder_layers = (shape["model.decoder_layers"] or layers) if self.has_encoder else 0
        vocabulary = self.fixed.get("model.vocabulary") or shape["data.vocabulary"]
        tables = 1 if self.fixed.get("model.tie_embeddings", True) else 2
        blocks = (layers + decoder_layers) * (attention + feed_forward) + decoder_layers * attention
        return int(blocks + tables * width * (vocabulary or self._usual_vocabulary))

    def _affordable_tokens(self, shape: Mapping[str, Any], passes: int = 1) -> float:
        """The given length in tokens, or what the machine does in its usual time."""
        steps, epochs, tokens, minutes = map(self.fixed.get, LENGTH)
        if steps:
            return float(steps * self.batch(0, shape))
        parameters = self.parameters(shape)
        by_time = (
            60 * (minutes or self.machine.minutes) * self.machine.flops / (6 * parameters * passes)
        )
        return float(tokens or (epochs and epochs * self.data.tokens) or by_time)

    @property
    def _is_timed(self) -> bool:
        return not any(map(self.fixed.get, LENGTH[:3]))

    def has_time_to_spare(self, shape: Mapping[str, Any]) -> bool:
        """Whether a translator runs out of data long before it runs out of time."""
        epochs = self._affordable_tokens(shape) / self.data.tokens
        has_teacher = self.fixed.get("tuning.teacher")
        return (
            self.has_encoder and self._is_timed and not has_teacher and epochs > 1.5 * MOST_EPOCHS
        )

    def tokens(self, shape: Mapping[str, Any], passes: int) -> float:
        """With no length given, `auto` reads all of the data, and no run reads it too often."""
        tokens = self._affordable_tokens(shape, passes)
        if any(map(self.fixed.get, LENGTH)):
            return tokens
        is_auto = self.fixed["model.size"] == "auto"
        wanted = max(tokens, self.data.tokens) if is_auto else tokens_for(self.parameters(shape))
        return min(wanted, MOST_EPOCHS * self.data.tokens)

    def batch(self, tokens: float, shape: Mapping[str, Any]) -> int:
        """It grows with the run, which keeps at least some hundred steps."""
        rows, given = map(self.fixed.get, BATCH)
        if rows:
            return int(rows * (TARGET_TOKENS if self.has_encoder else shape["model.context"]))
        if given:
            return int(given)
        if self.fixed.get("train.steps"):
            return 2 * self.machine.least_batch
        ideal = max(2048 * (tokens / 3e6) ** 0.55, min(self.machine.least_batch, tokens / 500), 512)
        step = 2 ** (int(math.log2(ideal)) - 1)
        return int(round(ideal / step) * step)


def _length_penalty(data: DataSize) -> float:
    """An unsure translator ends its sentences too soon, and little data leaves it unsure."""
    return round(min(1 + 0.15 * math.log2(max(400_000 / max(data.tokens, 1), 1)), 1.5), 1)


def _context(width: int) -> int:
    return int(min(max(2 ** round(math.log2(width)), 128), 4096))


def _rounded(number: float) -> float:
    return float(f"{number:.2g}")


def _rounded_decay(share: float) -> float:
    return round(1 - _rounded(min(max(share, 0.001), 0.05)), 4)
