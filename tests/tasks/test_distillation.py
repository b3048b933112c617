import shutil

import jax
import numpy as np
import pytest
from scipy.special import log_softmax

import transformer_jax as tj
from tests import tiny
from tests.parity.compare import FIXTURES, run
from tests.weight_files import change_weights


def test_the_objective_mixes_the_cross_entropy_with_the_teachers_kl(translation_run, pairs_file):
    tuning = {"teacher": translation_run.path, "teacher_share": 0.75, "temperature": 2}
    settings = tiny.settings_for("translation") | {"data.train": pairs_file, "tuning": tuning}
    experiment = tj.prepare(
        "translation", settings | {"model.width": 8, "train.label_smoothing": 0}
    )
    student, batch = experiment.model(), next(experiment.batches())
    loss = jax.jit(experiment.loss)(student, batch)

    inputs = [batch[name] for name in ("source", "inputs", "source_segments", "segments")]
    real = batch["weights"] > 0
    own, taught = (
        np.float64(run(x, *inputs))[real] for x in (student, tj.load(translation_run).model)
    )
    cross_entropy = -log_softmax(own, axis=1)[np.arange(len(own)), batch["targets"][real]].sum()
    own, taught = log_softmax(own / 2, axis=1), log_softmax(taught / 2, axis=1)
    divergence = np.sum(np.exp(taught) * (taught - own))
    assert loss.total == pytest.approx(cross_entropy, rel=1e-4)
    assert loss.metrics["teacher_kl"] == pytest.approx(divergence, rel=1e-3)
    assert loss.objective == pytest.approx(0.25 * cross_entropy + 0.75 * 4 * divergence, rel=1e-4)


def test_a_student_nears_its_teacher_and_needs_it_only_to_resume(tmp_path):
    teacher = shutil.copytree(FIXTURES / "gpt2", tmp_path / "teacher")
    (text := tmp_path / "a.txt").write_text("the cat sat on a mat " * 100)
    changes = {"tuning.teacher": teacher, "tuning.teacher_share": 1, "train.steps": 30}
    student = tiny.train("language-model", tmp_path / "run", text, changes)
    assert student.metrics[-1]["teacher_kl"] < 0.6 * student.metrics[0]["teacher_kl"]
    assert not [name for name in tiny.state_bits(student) if "reference" in name]

    config, moved = tmp_path / "run/config.yaml", teacher.rename(tmp_path / "moved")
    assert tj.load(student).tokenizer.size == tj.load(moved).tokenizer.size
    with pytest.raises(tj.UserError, match=r"tuning\.teacher: .* is no model"):
        tj.train(config, student, {"train.steps": 32})
    with pytest.raises(tj.UserError, match=r"other settings: tuning\.teacher"):
        tj.train(config, student, {"tuning.teacher": None})
    change_weights(moved / "model.safetensors")
    with pytest.raises(tj.UserError, match="was trained with another teacher"):
        tj.train(config, student, {"tuning.teacher": moved})


@pytest.mark.parametrize(
    ("preset", "changes", "message"),
    [
        ("language-model", {"data.tokenizer": FIXTURES / "bart"}, "has another vocabulary"),
        ("language-model", {"model.context": 128}, "has learned 64 positions"),
        ("translation", {}, "cannot teach translation"),
        ("masked-lm", {}, "is for language models and translators"),
    ],
)
def test_an_unsuitable_teacher_is_named(preset, changes, message, documents_file, pairs_file):
    data = pairs_file if preset == "translation" else documents_file
    settings = {"data.train": data, "tuning.teacher": FIXTURES / "gpt2"}
    with pytest.raises(tj.UserError, match=rf"tuning\.teacher.* {message}"):
        tj.prepare(preset, settings | changes)
