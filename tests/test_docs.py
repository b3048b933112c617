import re
import runpy

import pytest

from tests.tiny import ROOT
from transformer_jax import Config

PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]


def test_the_reference_pages_are_those_that_make_docs_writes():
    for name, content in runpy.run_path(ROOT / "docs/tools/reference.py")["pages"]().items():
        assert (ROOT / "docs" / name).read_text("utf-8") == content


def test_the_guide_shows_the_whole_example():
    example = (ROOT / "examples/own_task.py").read_text("utf-8")
    assert example in (ROOT / "docs/extending.md").read_text("utf-8")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_settings_and_files_that_a_page_names_exist(page):
    text = page.read_text("utf-8")
    keys = re.findall(
        r"[` ]((?:data|model|train|optimizer|mesh|compute|decode)\.[a-z_]+)[`=]", text
    )
    assert set(keys) <= set(Config.names())
    links = re.findall(r"\]\((?!http)([^)#]+)", text)
    assert [link for link in links if not (page.parent / link).exists()] == []
