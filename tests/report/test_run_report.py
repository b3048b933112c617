from pathlib import Path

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
    rows = [{"step": 1, "loss": 1.0}]
    page = run_report.render(text, rows, {text: text}, [{text: text}], {text: text})
    assert "<script>" not in page
    assert "&lt;script&gt;" in page
