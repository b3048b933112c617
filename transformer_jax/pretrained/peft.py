"""LoRA adapters in PEFT's layout, in both directions."""

import dataclasses
import math
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from transformer_jax.errors import UserError
from transformer_jax.layers.linear import LORA_SCALE, lora_names
from transformer_jax.models.blueprint import Weights
from transformer_jax.models.config import ModelConfig
from transformer_jax.pretrained import tensors
from transformer_jax.pretrained.family import Family, Json

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
BASE_FOLDER = "base"
"""Where an export keeps a base that is not published."""
PREFIX = "base_model.model."
UNSUPPORTED = (
    *("use_dora", "use_qalora", "use_bdlora", "lora_bias", "modules_to_save", "layer_replication"),
    *("trainable_token_indices", "target_parameters", "alora_invocation_tokens"),
    *("arrow_config", "kasa_config", "monteclora_config"),
)
"""Settings under which an adapter is more than a low-rank update of some matrices."""
KEEP_THE_BASE = (True, False, None, "gaussian", "eva", "orthogonal")
"""Values of `init_lora_weights`. The others, such as PiSSA, also change the base's weights."""


def check_config(path: str, config: Json) -> None:
    wrong = [key for key in UNSUPPORTED if config.get(key)]
    wrong += ["peft_type"] * (config.get("peft_type") != "LORA")
    wrong += ["bias"] * (config.get("bias", "none") != "none")
    wrong += ["init_lora_weights"] * (config.get("init_lora_weights") not in KEEP_THE_BASE)
    if wrong:
        raise UserError(
            f"The adapter {path} has {wrong[0]}={config.get(wrong[0])}, which transformer-jax does "
            "not support. Merge it with peft's merge_and_unload, and give the merged model."
        )
    if not isinstance(config.get("base_model_name_or_path"), str):
        raise UserError(f"{path} names no base. Set base_model_name_or_path in its {CONFIG}.")


class AdaptedTensors(tensors.Tensors):
    """A base's tensors, each of which gains an adapter's update as it is read."""

    def add(self, file: Path, config: Json, base: str, transposed: bool) -> None:
        """`transposed` says whether the matrices of the blocks are stored as [inputs, outputs]."""
        if not file.is_file():
            raise UserError(f"{file} is missing. An adapter in a pickle file is never read.")
        with tensors._opened(file) as stored:
            factors = {key: np.float32(stored.get_tensor(key)) for key in stored.keys()}  # noqa: SIM118
        self._updates: dict[str, tuple[Any, Any]] = {}
        for key in factors:
            module = re.sub(r"\.lora_[AB]\.weight$", "", key.removeprefix(PREFIX))
            down, up = (factors.get(f"{PREFIX}{module}.lora_{x}.weight") for x in "AB")
            name = f"{module.removeprefix(base)}.weight"
            if (
                down is None
                or up is None
                or name not in self._locations
                or not down.ndim == up.ndim == 2
            ):
                raise UserError(
                    f"{file} has a tensor, {key}, that is no update of a matrix of its base. Check "
                    "base_model_name_or_path, or merge it with peft's merge_and_unload."
                )
            up = up * _scale(config, module, len(down))
            is_transposed = transposed and module != "lm_head"
            self._updates[name] = (down.T, up.T) if is_transposed else (up, down)
        self._file = file
        self.precision = "float32"  # In 16 bits, a small update would be rounded away.

    def read(self, name: str) -> np.ndarray:
        tensor = super().read(name)
        if name not in self._updates:
            return tensor
        left, right = self._updates[name]
        if left.shape[1] != len(right) or (len(left), right.shape[1]) != tensor.shape:
            raise UserError(
                f"{self._file} does not fit {name} of its base. Check base_model_name_or_path."
            )
        return np.asarray(tensor.astype(np.float32) + left @ right)


def _scale(config: Json, module: str, rank: int) -> float:
    patterns = (config.get("alpha_pattern") or {}).items()
    own = (alpha for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?({pattern})", module))
    alpha = next(own, config.get("lora_alpha", 8))
    return float(alpha / (math.sqrt(rank) if config.get("use_rslora") else rank))


@dataclasses.dataclass(frozen=True)
class Adapter:
    """The LoRA factors of a run, to be exported."""

    factors: Weights
    base: str | None
    """The published model that they update. Without one, the export holds the base too."""
    revision: str | None = None

    def write(self, folder: Path, out: Path, family: Family, model: ModelConfig, task: str) -> Json:
        """Writes the weights into `folder`, and returns the config, for a folder that is `out`."""
        parts, is_transposed = defaultdict(list), False
        for name in (name for name in self.factors if name.endswith(".lora_down")):
            kernel = name.replace(".lora_down", ".kernel")
            down, up = (np.asarray(self.factors[x]) for x in lora_names(kernel))
            if (link := family.link(kernel, model)) is None or down.ndim != 2:
                raise UserError(f"PEFT has no adapter for {kernel}. Export the whole model.")
            module = link.names[0].replace("~", family.base).removesuffix(".weight")
            parts[module].append((link.part, down, up))
            is_transposed = link.transposed
        stored, ranks = {}, {}
        for module, found in parts.items():
            # A tensor that joins several of our matrices gets all their ranks, block by block.
            _, downs, ups = zip(*sorted(found, key=lambda part: part[0]), strict=True)
            up = np.block([[x * (m == n) for m in range(len(ups))] for n, x in enumerate(ups)])
            stored[f"{PREFIX}{module}.lora_A.weight"] = np.concatenate(downs)
            stored[f"{PREFIX}{module}.lora_B.weight"], ranks[module] = up, up.shape[1]
        contiguous = {name: np.ascontiguousarray(x) for name, x in stored.items()}
        safetensors.numpy.save_file(contiguous, folder / WEIGHTS, {"format": "pt"})
        rank = min(ranks.values())
        wider = {re.sub(r".*\.\d+\.", "", name): n for name, n in ranks.items() if n != rank}
        kind = "SEQ_2_SEQ_LM" if family.has_stack("encoder") else "CAUSAL_LM"
        return {
            "peft_type": "LORA",
            "task_type": kind if "Whisper" not in family.architectures[task] else None,
            "base_model_name_or_path": self.base or str(out / BASE_FOLDER),
            "revision": self.revision,
            "r": rank,
            "lora_alpha": int(LORA_SCALE * rank),
            "rank_pattern": wider,
            "alpha_pattern": {name: int(LORA_SCALE * n) for name, n in wider.items()},
            "target_modules": sorted({name.rpartition(".")[2] for name in ranks}),
            "fan_in_fan_out": is_transposed,
            "bias": "none",
            "inference_mode": True,
        }
