import re

import pytest

import transformer_jax as tj
from tests import tiny
from tests.tiny import ROOT
from transformer_jax import Config

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def test_the_building_blocks_example_runs():
    (code,) = re.findall(
        r"```python\n(.*?)```", (ROOT / "docs/architecture.md").read_text("utf-8"), re.S
    )
    names = {}
    exec(code, names)
    assert (names["z"].shape, names["lengths"].tolist()) == ((2, 5, 64), [8])


def test_the_example_of_an_own_attention_trains_and_decodes(tmp_path, documents_file, monkeypatch):
    (code,) = re.findall(
        r"```python\n(.*?)```", (ROOT / "docs/attention.md").read_text("utf-8"), re.S
    )
    train, small = tj.train, tiny.SETTINGS | {"data.train": documents_file}
    monkeypatch.setattr(tj, "train", lambda preset, _, own: train(preset, tmp_path, small | own))
    names = {}
    exec(code, names)
    assert names["run"].metrics[-1]["loss"] < names["run"].metrics[0]["loss"]
    assert tj.load(names["run"])("A dog", temperature=0)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_settings_and_files_that_a_page_names_exist(page):
    text = page.read_text("utf-8")
    keys = re.findall(
        r"[` ]((?:data|model|train|optimizer|mesh|compute|decode)\.[a-z_]+)[`=]", text
    )
    assert set(keys) <= set(Config.names())
    links = re.findall(r"\]\((?!http)([^)#]+)", text)
    assert [link for link in links if not (page.parent / link).exists()] == []
