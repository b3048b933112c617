import pytest

from transformer_jax.data.config import DataConfig
from transformer_jax.data.formats import references
from transformer_jax.errors import UserError

EXPECTED = [("We go.", "Wir gehen.", "Wir laufen."), ("Hello.", "Hallo."), ("Yes.", "Jawohl.")]


def test_aligned_files_after_the_second_are_further_references(save):
    texts = "We go.\nHello.\nYes.\n", "Wir gehen.\nHallo.\n\n", "Wir laufen.\n\nJawohl.\n\n\n"
    spec = ",".join(map(save, "abc", texts))
    assert references.read_all(spec, DataConfig()) == EXPECTED


def test_columns_after_the_second_are_further_references(save):
    path = save(
        "a.csv", "de2,en,de\nWir laufen.,We go.,Wir gehen.\n,Hello.,Hallo.\nJawohl.,Yes.,\n"
    )
    assert references.read_all(path, DataConfig(columns="en,de,de2")) == EXPECTED


def test_a_reference_with_too_few_lines_is_named(save):
    spec = ",".join(map(save, ("a", "b", "short"), ("x\ny\n", "x\ny\n", "x\n")))
    with pytest.raises(UserError, match="short has 1"):
        references.read_all(spec, DataConfig())
