import html
import re
import shutil

import numpy as np
import pytest

import transformer_jax as tj
from tests.parity.compare import FIXTURES
from transformer_jax import cli
from transformer_jax.data.tokenizers.spelling import spell
from transformer_jax.report.attention import is_right_to_left, readable
from transformer_jax.tasks.attention_views import View

ATTACK = "</script><img src=x onerror=alert(1)>"
PERSIAN = ["من", " کتا", "ب", " می", "خوانم"]


@pytest.fixture
def maps():
    """In layer 0, head 1, query i attends to key i + 1 alone. Everything else is even."""
    weights = np.full((2, 2, 5, 6), 1 / 6, np.float32)
    weights[0, 1] = np.eye(5, 6, k=1)
    english = ["I", " read", " a", " book", ATTACK, "$x^$"]
    even = np.full((1, 2, 6, 6), 1 / 6, np.float32)
    return tj.AttentionMaps(
        [View("encoder", english, english, even), View("cross", PERSIAN, english, weights)]
    )


def test_a_translators_views_have_its_tokens_and_rows_that_sum_to_one(translation_run):
    translate = tj.load(translation_run, {"compute.scan": True, "compute.remat": True})
    encoder, decoder, cross = translate.attention("The dog sees 犬.").views
    assert "".join(cross.keys).strip() == "The dog sees 犬.</s>"
    assert "犬" in encoder.keys  # Its three bytes are one label.
    assert (
        "".join(cross.queries).removesuffix("</s>").strip() == translate("The dog sees 犬.").strip()
    )
    for view in (encoder, decoder, cross):
        assert view.weights.shape == (1, 2, len(view.queries), len(view.keys))
        np.testing.assert_allclose(view.weights.sum(axis=-1), 1, atol=1e-5)
    assert not np.triu(decoder.weights, 1).any()


def test_the_weights_are_those_that_the_model_uses():
    loaded = tj.load(FIXTURES / "bert-words")
    (view,) = loaded.attention("a [MASK] b").views
    assert view.keys[0] == "[CLS]"
    assert "[MASK]" in view.keys
    ids = np.array([[*loaded.tokenizer.encode_marked("[CLS] a [MASK] b [SEP]")]])
    x = loaded.model.encoder_stem(loaded.model.embedding(ids), np.arange(ids.shape[1])[None])
    np.testing.assert_allclose(
        view.weights[0], loaded.model.encoder.blocks[0].mixer.weights(x)[0], atol=1e-5
    )


@pytest.mark.parametrize("name", ["gpt2", "t5", "distilbert-spans"])
def test_the_command_writes_a_picture_and_a_page_for_a_published_model(name, tmp_path):
    (tmp_path / "in.txt").write_text("a b\tc\n")
    for out, begins in ((tmp_path / "a.PNG", b"\x89PNG"), (tmp_path / "a.html", b"<!doctype")):
        with pytest.raises(SystemExit, match="0"):
            cli.main(
                [
                    "attention",
                    str(FIXTURES / name),
                    "--input",
                    str(tmp_path / "in.txt"),
                    "--out",
                    str(out),
                ]
            )
        assert out.read_bytes().startswith(begins)


def test_what_cannot_be_shown_gets_a_message(language_run, maps, tmp_path):
    with pytest.raises(tj.UserError, match="at most 32 can be shown"):
        tj.load(language_run).attention("word " * 100)
    for name, options, message in [
        ("a.txt", {}, r"must end in \.html"),
        ("a.png", {"layer": 2}, "Choose from 0 to 1"),
        ("a.html", {"head": -1}, "no head -1"),
    ]:
        with pytest.raises(tj.UserError, match=message):
            maps.save(tmp_path / name, **options)


def test_persian_in_bytes_is_spelled_in_whole_letters(language_run):
    tokenizer = tj.load(language_run).tokenizer
    assert spell(tokenizer, tokenizer.encode("کتاب")).labels == list("کتاب")


def test_a_word_that_is_cut_keeps_its_letters_joined_only_where_they_join():
    assert readable(PERSIAN) == ["من", "کتا", "ب", "می\u200d", "\u200dخوانم"]
    assert is_right_to_left([*PERSIAN[:1], "<endoftext>"])


def test_a_picture_shapes_persian_and_runs_it_from_right_to_left(maps):
    from matplotlib.textpath import TextPath

    word, apart = (
        TextPath((0, 0), text).get_extents().width for text in ("سیب", "س\u200cی\u200cب")
    )
    assert word < 0.8 * apart
    view = maps.views[1]
    turned = tj.AttentionMaps([View("cross", view.keys, view.queries, view.weights.swapaxes(2, 3))])
    figure = turned.figure()
    figure.draw_without_rendering()  # A dollar sign that began a formula would fail here.
    assert figure.axes[0].xaxis_inverted()
    assert not maps.figure().axes[1].xaxis_inverted()


def test_a_page_holds_no_markup_of_the_users_and_fetches_nothing(maps):
    page = maps.page()
    assert ATTACK not in page
    assert not re.search("https?:", page)
    assert html.unescape(re.search('srcdoc="([^"]*)"', maps._repr_html_())[1]) == page


@pytest.mark.browser
@pytest.mark.parametrize("inline", [False, True], ids=["file", "notebook"])
def test_the_page_works_in_a_browser(maps, inline):
    from playwright.sync_api import sync_playwright

    program = next(filter(None, map(shutil.which, ("chromium", "google-chrome"))))
    with sync_playwright() as playwright:
        tab = playwright.chromium.launch(executable_path=program).new_page(offline=True)
        trouble = []
        for event in ("pageerror", "dialog", "request"):
            tab.on(event, lambda cause: trouble.append(cause))
        tab.set_content(maps._repr_html_() if inline else maps.page())
        page = tab.frame_locator("iframe") if inline else tab
        queries, keys = page.locator("#queries .token"), page.locator("#keys .token")

        page.locator("canvas").nth(1).click()
        assert [page.locator(f"#{name}").input_value() for name in ("layer", "head")] == ["0", "1"]
        queries.nth(2).hover()
        assert [key.get_attribute("title") for key in keys.all()] == [
            f"{i == 3:.3f}" for i in range(6)
        ]
        assert page.locator("#lines line").count() == 1
        keys.nth(1).hover()
        assert queries.nth(0).get_attribute("title") == "1.000"

        assert keys.nth(4).text_content() == ATTACK
        assert queries.nth(0).bounding_box()["x"] > queries.nth(1).bounding_box()["x"]
        assert keys.nth(0).bounding_box()["x"] < keys.nth(1).bounding_box()["x"]
        page.locator("#view").select_option(label="Encoder")
        assert (queries.count(), page.locator("canvas").count(), trouble) == (6, 2, [])
