"""Tiny random checkpoints that transformers wrote, against the outputs that it gave for them."""

import functools
import json
import re

import numpy as np
import pytest
import safetensors.numpy

import transformer_jax as tj
from tests.parity import compare
from tests.parity.compare import FIXTURES
from transformer_jax.pretrained.family import FAMILIES

NAMES = sorted(folder.name for folder in FIXTURES.iterdir())
WINDOWED = ["mistral", "qwen2", "qwen3", "gemma2", "gemma3"]
MIXTURES = ["mixtral", "qwen3-moe", "granite-moe"]

LENGTH_LIMITS = {
    "gpt2": {"max_length": 64},  # It has learned 64 positions.
    **{name: {"max_new_tokens": 64} for name in ("bart", "marian", "m2m-100")},
    **{name: {"max_new_tokens": 512} for name in ("t5", "flan-t5", "mt5")},
    **{name: {"max_new_tokens": 200} for name in ("llama-3", "llama-linear", *WINDOWED, *MIXTURES)},
}
"""An export states where we stop, since transformers would stop after 20 tokens."""
load = functools.cache(lambda name: tj.load(FIXTURES / name))


def tensors(folder):
    files = folder.glob("*.safetensors")
    return {
        name.replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias"): x
        for file in files
        for name, x in safetensors.numpy.load_file(file).items()
    }


def test_every_family_has_a_fixture():
    configs = FIXTURES.parent.glob("*/*/config.json")
    kinds = {json.loads(path.read_text())["model_type"] for path in configs}
    assert kinds == set(FAMILIES)


@pytest.mark.parametrize("name", NAMES)
def test_ids_and_logits_are_transformers(name):
    compare.assert_same_logits(load(name), *compare.stored(name))


@pytest.mark.parametrize("name", ["gpt2", "llama-3", "t5", "bart"])
def test_greedy_and_beam_search_give_transformers_tokens_under_every_rule(name):
    job, expected = compare.stored(name)
    assert len(job["searches"]) == 7
    compare.assert_same_tokens(load(name), job, expected)


@pytest.mark.parametrize(
    ("name", "search"), [("gemma2", 0), ("gemma3", 1), ("marian", 1), ("mixtral", 0)]
)
def test_search_gives_transformers_tokens_past_a_window_and_with_bad_words(name, search):
    """`make parity` runs every search on every family."""
    compare.assert_same_tokens(load(name), *compare.stored(name), only=search)


@pytest.mark.parametrize("name", NAMES)
def test_an_export_has_the_tensors_that_transformers_wrote_and_loads_the_same(name, tmp_path):
    original = load(name)
    original.export(tmp_path)
    written, theirs = tensors(tmp_path), tensors(FIXTURES / name)
    assert not [
        key for key in theirs.keys() - written.keys() if not re.search("pooler|inv_freq", key)
    ]
    for key in written.keys() & theirs.keys():
        unused = 2 if "position" in key and ("roberta" in name or "bart" in name) else 0
        assert np.array_equal(written[key][unused:], theirs[key][unused:]), key
    again = tj.load(tmp_path)
    assert again.config.decode == original.config.decode.replace(**LENGTH_LIMITS.get(name, {}))
    assert again.task.labels == original.task.labels
    compare.assert_same_logits(again, *compare.stored(name))
