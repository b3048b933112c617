"""What each model class declares about its settings and parameters, against what it does."""

import ast
import functools
import re

import jax
import numpy as np
import pytest

import transformer_jax as tj
from tests.tiny import ROOT
from transformer_jax.layers.parameters import Role
from transformer_jax.models.blueprint import Blueprint
from transformer_jax.utils.flax import nnx
from transformer_jax.utils.settings import Settings

IDS, PIXELS = np.ones((1, 4), np.int32), np.ones((1, 8, 8, 3), np.float32)
SMALL = {"layers": 1, "width": 8, "heads": 2, "context": 8, "dropout": 0.1, "lora_rank": 1}
PICTURE = {"image_size": 8, "patch_size": 2, "window": 2}
LEARNED = {"positions": "learned", "token_types": 2, "tie_embeddings": False, "norm": "layer"}
SPARSE = {"layers": 2, "attention": "longformer,compressed", "attention_bias": True}
YARN = {"yarn_context": 4, "attention": "window", "positions": "rotary+sinusoidal", "qk_norm": True}
SKIPS = {"embedding_skip": True, "value_embeddings": 1}
MODELS = {
    "language": (tj.LanguageModel, SPARSE | SKIPS | {"output_bias": True}, [11], [IDS]),
    "yarn": (tj.LanguageModel, YARN | {"norm_place": "both"}, [11], [IDS]),
    "mixture": (tj.LanguageModel, {"experts": 3, "feed_forward_bias": True}, [11], [IDS]),
    "translator": (tj.EncoderDecoder, {"positions": "relative"}, [11], [IDS, IDS]),
    "gru": (tj.RecurrentEncoderDecoder, {"recurrent": "gru", "lora_rank": 0}, [11], [IDS, IDS]),
    "words": (tj.TextEncoder, LEARNED | {"contact_head": True}, [11, "words"], [IDS]),
    "classes": (tj.TextEncoder, {"positions": "none", "norm": "none"}, [11, "classes"], [IDS]),
    "vit": (tj.VisionTransformer, PICTURE | {"pooling": "first"}, [3], [PIXELS]),
    "swin": (tj.Swin, PICTURE | {"stages": (1, 1)}, [3], [PIXELS]),
    "detr": (tj.Detr, {"resnet": (1, 1, 1, 1), "resnet_width": 2}, [3], [PIXELS]),
    "speech": (tj.SpeechToText, LEARNED | {"mel_bins": 3}, [11], [PIXELS[:, 0], IDS]),
    "forecaster": (tj.Forecaster, {"patch_size": 4}, [], [np.ones((1, 8), np.float32)]),
}
OTHER_VALUES = {
    **{"alignment": "dot", "attention": "linear", "positions": "alibi", "activation": "silu"},
    **{"norm": "layer", "norm_place": "post", "pooler": "relu", "pooling": "first"},
    **{"rotary_band": (2, 8), "rotary_rates": (1, 0.5), "resnet": (2, 1, 1, 1), "stages": (1,)},
    **{"recurrent": "lstm", "attention_dropout": 0.5, "feed_forward_layer": "Other"},
    **{"sinusoids": "halves", "backbone": "decoder", "classifier_pooling": "mean"},
    **{"yarn_turns": (4, 2), "value_embeddings": 1, "normalise_gates": True},
}
READ_OUTSIDE_MODELS = {
    *("pretrained", "family", "vocabulary", "context", "max_context", "train_length"),
    *(
        "stages",
        "recurrent",
        "image_size",
        "pooling",
        "unit_embeddings",
        "size",
        "r_drop",
        "balancing",
    ),
}
READ_BY_OTHER_HEADS = {"words": {"pooler", "classifier_pooling"}, "classes": {"tie_embeddings"}}
"""What an encoder with each head leaves to the other."""
REFUSED = {"yarn": {"rotary_band", "rotary_rates"}}
"""What only the config's own checks read."""


def config_of(name):
    return tj.ModelConfig(**SMALL | MODELS[name][1])


def trace(name, config):
    """A model's blueprint, and the program of its forward pass with its constants."""
    kind, _, arguments, inputs = MODELS[name]
    blueprint = Blueprint(lambda rngs: kind(config, *arguments, rngs=rngs))
    options = {} if kind is tj.SpeechToText else {"dropout_key": np.zeros(2, np.uint32)}
    program = jax.make_jaxpr(lambda model: model(*inputs, **options))(blueprint.abstract)
    return blueprint, re.sub("0x[0-9a-f]+", "", f"{program} {program.consts}")


@functools.cache
def traced(name):
    """As `trace`, with the settings that were read meanwhile."""
    read = set()

    class Watched(tj.ModelConfig):
        def __getattribute__(self, key):
            read.add(key)
            return super().__getattribute__(key)

    return *trace(name, Watched.model_construct(**dict(config_of(name)))), read


@pytest.mark.parametrize("name", MODELS)
def test_a_model_reads_the_settings_that_it_declares(name):
    used = MODELS[name][0].settings(config_of(name))
    unread = (used.architecture | used.options) - traced(name)[2]
    assert unread - READ_OUTSIDE_MODELS == (READ_BY_OTHER_HEADS | REFUSED).get(name, set())


@pytest.mark.parametrize("name", MODELS)
def test_the_settings_that_a_model_does_not_declare_change_nothing(name):
    def other(key, value):
        return OTHER_VALUES.get(key, not value if isinstance(value, bool) else 2 * (value or 1))

    config = config_of(name)
    used = MODELS[name][0].settings(config)
    changes = {key: other(key, value) for key, value in config if key not in used}
    changes.pop("recurrent", None)  # A stack refuses it.
    changes.pop("yarn_context", None)  # It cannot stand beside rotary_band.
    assert trace(name, config.model_copy(update=changes))[1] == traced(name)[1]


def test_every_model_setting_belongs_to_some_model():
    used = [MODELS[name][0].settings(config_of(name)) for name in MODELS]
    assert [key for key in tj.ModelConfig.model_fields if not any(key in x for x in used)] == []


@pytest.mark.parametrize(("given", "read"), [("30M", 30_000_000), ("auto", "auto"), (None, None)])
def test_a_size_is_a_count_or_auto(given, read):
    assert tj.ModelConfig(size=given).size == read


def last_name(node):
    return getattr(node, "attr", None) or getattr(node, "id", None)


@functools.cache
def source_nodes():
    paths = ROOT.glob("transformer_jax/**/*.py")
    return [list(ast.walk(ast.parse(path.read_text("utf-8")))) for path in paths]


@pytest.mark.parametrize("section", [k for k, x in tj.Config() if isinstance(x, Settings)])
def test_every_setting_is_read_from_its_own_section(section):
    """A read counts only on an object with the section's name or class, or an alias of one."""
    kind, read = type(getattr(tj.Config(), section)), set()
    for nodes in source_nodes():
        owners = {section, *["corpus"] * (section == "data")}  # A corpus has the data settings.
        for node in nodes:
            if isinstance(node, ast.ClassDef) and node.name == kind.__name__:
                owners.add("self")
            elif getattr(getattr(node, "annotation", None), "id", None) == kind.__name__:
                owners.add(node.arg if isinstance(node, ast.arg) else ast.unparse(node.target))
            elif last_name(node) == "config" and last_name(getattr(node, "value", 0)) == "trainer":
                owners |= {"config"} if section == "train" else set()
            elif isinstance(node, ast.Assign):
                target, value = (getattr(x, "elts", [x]) for x in (node.targets[0], node.value))
                pairs = zip(target, value, strict=False)
                owners |= {last_name(a) for a, b in pairs if last_name(b) in owners} - {None}
        for node in nodes:
            if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load):
                read |= {node.attr} if last_name(node.value) in owners else set()
    assert kind.model_fields.keys() - read == set()


@pytest.mark.parametrize("name", MODELS)
def test_each_parameter_is_treated_as_in_saved_runs(name):
    """The expectations are the rules by which runs of format 1 were trained and loaded."""
    blueprint = traced(name)[0]
    for key, role in blueprint.roles.items():
        if ".router." in key:
            assert role == Role.MATRIX
            continue
        ndim = blueprint.shapes[key].ndim - (".experts." in key)
        rounded = re.fullmatch(
            r".*blocks\..*\.kernel|(.*\.)?(embedding|value_embeddings\.0|output)\.table", key
        )
        assert Role.EXTERNAL not in role, key
        assert role.is_matrix == (ndim > 1), key
        assert role.uses_muon == (ndim == 2 and "blocks" in key and "table" not in key), key
        assert role.is_quantised == bool(ndim == 2 and rounded), key
        assert (Role.LABELS in role) == (".labels." in key), key
        assert Role.POSITION_TABLE in role or not key.endswith("stem.positions.table"), key
        trains = name == "gru" or ".lora_" in key or key.startswith("head.")
        assert (key in blueprint.trainable) == trains, key


def test_plain_flax_parameters_get_roles_and_are_never_quantised():
    def build(rngs):
        layer = functools.partial(nnx.Linear, 2, 2, rngs=rngs)
        return nnx.Dict(blocks=nnx.List([layer(use_bias=False)]), head=layer())

    roles = Blueprint(build).roles
    assert {name: role & ~Role.EXTERNAL for name, role in roles.items()} == {
        "blocks.0.kernel": Role.BLOCK_MATRIX,
        "head.kernel": Role.MATRIX | Role.HEAD,
        "head.bias": Role.VECTOR | Role.HEAD,
    }
    assert not any(role.is_quantised for role in roles.values())


def test_a_language_models_flops_are_six_for_each_matrix_entry_and_token_plus_attention():
    config = tj.ModelConfig(layers=2, width=8, heads=2)
    shapes = Blueprint(lambda rngs: tj.LanguageModel(config, 11, rngs=rngs)).shapes.values()
    entries = sum(x.size for x in shapes if x.ndim == 2)
    assert tj.LanguageModel.work(config, 11, 5).flops() == 6 * entries * 5 + 12 * 2 * 8 * 5 * 5
