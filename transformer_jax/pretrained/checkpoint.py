"""A model in the Hugging Face layout, from a folder or the hub."""

import functools
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from transformer_jax.data.io import hub
from transformer_jax.data.pipeline import holdout
from transformer_jax.data.tokenizers import sentence_piece, tokenizer_files
from transformer_jax.data.tokenizers.tokenizer import Tokenizer
from transformer_jax.errors import UserError, suggest
from transformer_jax.layers.parameters import HEAD_PREFIX, Role, Roles
from transformer_jax.models.config import ModelConfig
from transformer_jax.pretrained import generation, peft, preprocessing, sentence_models, tensors
from transformer_jax.pretrained.family import FAMILIES, LEAVES, MULTI_LABEL, REGRESSION, Link
from transformer_jax.utils.storage import Folder

SMALL_FILES = (
    "config.json",
    "generation_config.json",
    peft.CONFIG,
    preprocessing.FILE,
    *tokenizer_files.NAMES,
    *sentence_models.NAMES,
)
VOCABULARY_FILES = ("tokenizer.json", "vocab.json", "vocab.txt", sentence_piece.T5)
WEIGHT_FILES = (tensors.SINGLE, tensors.INDEX, "model-*.safetensors", "pytorch_model-*.safetensors")


class Checkpoint:
    """A published model, or a PEFT adapter that is merged into one.

    Its weights are downloaded only after its config has been accepted.
    """

    def __init__(self, path: str, revision: str | None = None) -> None:
        self.path = self._base_path = path
        self._folder = self._own_folder = _small_files(path, revision)
        self._adapter = self._json(peft.CONFIG) if self._folder.local else {}
        if self._adapter:
            peft.check_config(path, self._adapter)
            self._base_path = self._adapter["base_model_name_or_path"]
            if self._own_folder.has(f"{peft.BASE_FOLDER}/config.json"):
                self._base_path = self._own_folder / peft.BASE_FOLDER
            self._folder = _small_files(self._base_path, self._adapter.get("revision"))
        if not (self._folder.local and self._folder.has("config.json")):
            raise UserError(
                f"{self._base_path} is no model: it has neither a run's config.yaml nor, on this "
                "machine, a config.json. Check the path."
            )
        self.config = self._json("config.json")
        if (kind := str(self.config.get("model_type"))) not in FAMILIES:
            raise UserError(
                f"{path} is a model of type {kind}, which transformer-jax does not support. "
                f"It has {', '.join(sorted(FAMILIES))}."
            )
        self.family = FAMILIES[kind]
        self.task = self._default_task()
        self._model: dict[str, Any] = self.family.settings(self.config) | {"family": kind}
        self._model |= self.family.more_settings(self._json)

    def _json(self, name: str) -> dict[str, Any]:
        folder = self._folder_with(name)
        try:
            return dict(folder.read_json(name, {}))
        except (ValueError, TypeError) as error:
            raise UserError(f"{folder / name} is not valid JSON: {error}") from None

    def _folder_with(self, *names: str) -> Folder:
        """An adapter's own files, such as its tokenizer, go over those of its base."""
        return self._own_folder if any(map(self._own_folder.has, names)) else self._folder

    @property
    def precision(self) -> str:
        return self.tensors.precision

    @property
    def revision(self) -> str | None:
        is_whole = hub.is_name(self.path) and not self._adapter
        return Path(self._folder.path).name if is_whole else None

    def _default_task(self) -> str:
        """The task of the class that saved the checkpoint."""
        classes = self.family.architectures
        usual = [*classes.values()][0 if self.family.generates else -1]
        named = (self.config.get("architectures") or [usual])[0]
        named = named.replace("ForPreTraining", "ForMaskedLM").replace("WithLMHeadModel", "Model")
        tasks = [task for task, name in classes.items() if name == named]
        if not tasks and named.lower() != f"{self.family.name}model".replace("_", ""):
            supported = ", ".join(dict.fromkeys(classes.values()))
            raise UserError(f"{self.path} is a {named}, and transformer-jax supports {supported}.")
        if self._folder.has(sentence_models.MODULES):  # sentence-transformers uses the body alone.
            tasks = list(filter(self.family.is_headless, classes))
            if not tasks:
                raise self.family.unsupported(sentence_models.MODULES, "a sentence model's")
        return (tasks or [*classes])[0]

    def settings(self, task: str) -> dict[str, Any]:
        """The sections of our config that the checkpoint decides."""
        if task == "classification" and task not in self.family.architectures:
            raise self._missing(Role.HEAD, None)
        model: dict[str, Any] = self._model | {"tie_embeddings": self._tied()}
        model |= self.family.task_settings(task)
        model |= self.family.stored_settings(self.tensors.names, self.tensors.read)
        if self.family.is_headless(task):
            model |= sentence_models.read(self._folder, model["context"])
        sections = {"model": model, "decode": {}, "data": {}, "precision": self.tensors.precision}
        if self.family.generates and self.family.head(self.task) and self.family.head(task):
            self._check_last_token()
        if self.family.generates and not self.family.head(task):
            by_task = self.config.get("task_specific_params") or {}
            extra = by_task.get(self.family.task_parameters.get(task), {})
            sections["decode"] = generation.decode_settings(self._generation | extra)
            sections["data"] = {"prefix": ((self.config | extra).get("prefix") or "").strip()}
        return sections

    def _check_last_token(self) -> None:
        """Refuses a classifier for which transformers gives a text's last token another part."""
        last = self.tokenizer.frame.after[-1:] if self.tokenizer else []
        if self.family.has_stack("encoder"):
            for key in ("eos_token_id", "decoder_start_token_id"):
                if [self.config.get(key, 2)] != last:
                    raise self.family.unsupported(key, "another token than the last of each text")
        elif [self.config.get("pad_token_id")] == last:
            raise self.family.unsupported("pad_token_id", "the last token of each text")

    @functools.cached_property
    def _generation(self) -> dict[str, Any]:
        """Older checkpoints keep these settings in their config."""
        ids = {key: self.config.get(key) for key in ("eos_token_id", "decoder_start_token_id")}
        found = ids | (self._json("generation_config.json") or self.config)
        return {key: found[key] for key in found.keys() - self.family.own_generation}

    @functools.cached_property
    def tokenizer(self) -> Tokenizer | None:
        if not self.family.reads_text:
            return None
        tokenizer = Tokenizer.load(self._folder_with(*VOCABULARY_FILES).path).as_published()
        if (start := self._generation.get("decoder_start_token_id")) is not None:
            tokenizer.start, tokenizer.settings["decoder_start_token"] = (
                start,
                tokenizer.pieces([start])[0],
            )
        return tokenizer

    @property
    def facts(self) -> dict[str, Any]:
        facts = self.family.facts(self._json) | {holdout.VERSION_FACT: holdout.VERSION}
        if self.tokenizer:
            facts["opens"] = bool(self.tokenizer.frame.before)
        if (head := self.family.head(self.task)) in ("classes", "tags", "objects"):
            count = self.config.get("num_labels", 2)
            names = self.config.get("id2label") or {i: f"LABEL_{i}" for i in range(count)}
            facts[head] = [str(names[key]) for key in sorted(names, key=int)]
        problem = self.config.get("problem_type") if head == "classes" else None
        if problem == REGRESSION and len(names) > 1:
            raise self.family.unsupported("problem_type", "a regression with several outputs")
        if problem == MULTI_LABEL:
            facts["multi_label"] = True
        if head == "spans" and self.config.get("allow_no_answer"):
            facts["unanswerable"] = True
        return facts

    @functools.cached_property
    def tensors(self) -> tensors.Tensors:
        folder = Path(self._folder.path)
        paths = tensors.files_in(folder)
        if hub.is_name(self._base_path) and not (paths and all(map(Path.is_file, paths))):
            hub.fetch(self._base_path, WEIGHT_FILES, revision=folder.name, bar=True)
        if not self._adapter:
            return tensors.Tensors(folder, self.path, self.family.base)
        file = Path(self._own_folder / peft.WEIGHTS)
        if hub.is_name(self.path) and not file.is_file():
            hub.fetch(self.path, [peft.WEIGHTS], revision=file.parent.name, bar=True)
        adapted = peft.AdaptedTensors(folder, self._base_path, self.family.base)
        link = self._link("decoder.blocks.0.mixer.query.kernel")
        adapted.add(file, self._adapter, self.family.base, bool(link and link.transposed))
        return adapted

    def _tied(self) -> bool:
        """A checkpoint's own output layer wins over a config that says that it is tied."""
        output = self._find("output.table") or self._find("head.words.output.table")
        if not (output and (table := self._find("embedding.table"))):
            return bool(self._model.get("tie_embeddings", True))
        return np.array_equal(self.tensors.read(output), self.tensors.read(table))

    def _link(self, weight: str) -> Link | None:
        return self.family.link(weight, ModelConfig(**self._model))

    def _find(self, weight: str) -> str | None:
        link = self._link(weight)
        names = [name.removeprefix("~") for name in link.names] if link else []
        return next((name for name in names if name in self.tensors.names), None)

    def weights(
        self, shapes: Mapping[str, jax.ShapeDtypeStruct], roles: Roles, new_head: bool
    ) -> Iterator[tuple[str, jax.Array]]:
        """Reads each weight straight onto its devices. With `new_head`, a head may be missing."""
        links = {name: self._link(name) for name in shapes}
        self._check_unexpected([link for link in links.values() if link])
        saved_head = f"{HEAD_PREFIX}{self.family.head(self.task)}."
        for name, shape in shapes.items():
            link, stored, role = links[name], self._find(name), roles[name]
            # A tagger's and a classifier's last layers have one name, and must not be confused.
            if Role.LABELS in role and not name.startswith(saved_head):
                stored = None
            if link and stored:
                value = link.ours(self.tensors.read(stored))
            elif link and link.optional:
                value = np.zeros(shape.shape)
            elif new_head and Role.HEAD in role:
                continue
            else:
                raise self._missing(role, link)
            if Role.POSITION_TABLE in role:
                value = value[: shape.shape[0]]  # A shorter model.context keeps the first.
            if value.shape != shape.shape:
                raise UserError(
                    f"The tensor {stored} of {self.path} has the shape {value.shape}, where "
                    f"{shape.shape} is needed. Check its config.json, and model.context."
                )
            yield name, _to_devices(value, shape)

    def _missing(self, role: Role, link: Link | None) -> UserError:
        if link is None:
            tasks = self.family.architectures
            return UserError(
                f"A {self.family.name} model cannot do this task. {suggest('', tasks)}"
            )
        advice = "Fine-tune it for this task first." if Role.HEAD in role else "Fetch it again."
        return UserError(f"{self.path} lacks the tensor {link.names[0].lstrip('~')}. {advice}")

    def _check_unexpected(self, links: list[Link]) -> None:
        """Refuses a tensor that the model would not use, unless it belongs to another head."""
        expected = {name for link in links for name in link.names}
        for ours, theirs in self.family.modules.items():
            if ours.startswith((HEAD_PREFIX, "output")):
                expected |= {
                    f"{name}.{leaf}" for name in theirs.split("|") for leaf in LEAVES.values()
                }
        expected = {name.removeprefix("~") for name in expected}
        for name in self.tensors.names:
            if name not in expected and not re.fullmatch(self.family.ignored, name):
                raise UserError(
                    f"{self.path} has a tensor, {name}, for which its config.json has no place. "
                    "Check that the config belongs to these weights."
                )


def _small_files(path: str, revision: str | None) -> Folder:
    return Folder(hub.fetch(path, SMALL_FILES, revision) if hub.is_name(path) else path)


def _to_devices(value: np.ndarray, shape: jax.ShapeDtypeStruct) -> jax.Array:
    def part(index: Any) -> np.ndarray:
        return np.ascontiguousarray(value[index], shape.dtype)

    return jax.block_until_ready(jax.make_array_from_callback(shape.shape, shape.sharding, part))
