import shutil
from pathlib import Path

import pytest

import transformer_jax as tj
from transformer_jax import cli
from transformer_jax.report import run_report


def test_a_report_has_curves_scores_and_samples_but_no_place_of_data(translation_run, pairs_file):
    page = Path(translation_run.report).read_text(encoding="utf-8")
    assert "data:image/png;base64,iVBOR" in page
    assert f"{translation_run.scores['chrf']:.3f}" in page
    assert (
        sum(line.split("\t")[0] in page for line in pairs_file.read_text("utf-8").splitlines())
        >= 10
    )
    assert str(pairs_file) not in page


def test_users_text_stays_text():
    text = "<script>alert(1)</script>"
    rows = [{"step": 1, "loss": 1.0, "valid_$x^$": 1.0}]
    run = run_report.Summary(rows, {text: text}, {text: text})
    both = {text: run, "$x^$": run._replace(settings={})}
    tables = {text: [{text: text}]}
    for page in (run_report.render(text, run, tables), run_report.render_comparison(both, tables)):
        assert "<script>" not in page
        assert "&lt;script&gt;" in page


def test_a_comparison_has_each_runs_scores_and_only_the_settings_that_differ(
    translation_run, language_run, pairs_file, tmp_path
):
    with pytest.raises(SystemExit, match="0"):
        cli.main(["report", translation_run.path, language_run.path, "--out", f"{tmp_path}/a.html"])
    page = (tmp_path / "a.html").read_text("utf-8")
    assert f"{translation_run.scores['chrf']:.3f}" in page
    assert f"{language_run.scores['perplexity']:.3f}" in page
    assert "model.positions" in page
    assert "model.width" not in page
    assert str(pairs_file) not in page


def test_a_run_that_has_not_ended_shows_its_best_loss_and_a_folder_that_is_none_is_refused(
    language_run, tmp_path
):
    shutil.copytree(language_run, tmp_path / "run", ignore=shutil.ignore_patterns("scores.json"))
    tj.compare([tmp_path / "run"], tmp_path / "a.html")
    assert f"{language_run.scores['loss']:.3f}" in (tmp_path / "a.html").read_text("utf-8")
    with pytest.raises(tj.UserError, match="is not a run"):
        tj.compare([tmp_path], tmp_path / "a.html")


def test_each_score_has_a_panel_with_a_line_for_each_corpus():
    names = "loss", "l2", "valid_loss", "valid_bleu/news", "valid_bleu", "valid_loss/news"
    panels = run_report.metric_panels([{"step": 1, "data_wait": 0} | dict.fromkeys(names, 1.0)])
    assert {title: list(lines) for title, lines in panels.items()} == {
        "Loss": ["training", "validation", "validation, news"],
        "l2": ["training"],
        "bleu": ["validation", "validation, news"],
    }


def test_a_translators_report_has_its_worst_outputs_and_its_scores_by_length(translation_run):
    page = Path(translation_run.report).read_text(encoding="utf-8")
    assert "The worst outputs" in page
    assert "Scores by the length of the source" in page


def test_a_comparison_tests_translators_from_the_outputs_that_they_keep(translation_run, tmp_path):
    copy = shutil.copytree(translation_run, tmp_path / "copy")
    tj.compare([translation_run, copy], tmp_path / "a.html")
    page = (tmp_path / "a.html").read_text("utf-8")
    assert "Paired bootstrap against translation" in page
    assert f"{translation_run.scores['chrf']:.2f} ±" in page
