import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import transformer_jax as tj
from tests import tiny
from transformer_jax.training import checkpoints, checksums
from transformer_jax.training.checkpoints import Checkpoint, Progress
from transformer_jax.training.run_folder import RunFolder
from transformer_jax.training.saver import Saver, checkpoint_interval
from transformer_jax.utils.storage import DamagedFileError, StorageError

SHAPE = jax.ShapeDtypeStruct((64, 64), "float32", sharding=jnp.zeros(()).sharding)


def save(path, steps, best=None):
    folder = RunFolder(path)
    with Saver(folder, Progress()) as saver:
        for step in steps:
            state = {"w": jnp.asarray(tiny.normal(64, 64, seed=step))}
            saver.save(state, Progress(step, best_step=best))
    return folder


def change_bytes(checkpoint):
    """Eight bytes in the middle of each file of arrays."""
    for path in checkpoint.glob("state/ocdbt.process_0/d/*"):
        if (size := len(content := path.read_bytes())) > 10_000:
            path.write_bytes(content[: size // 2] + b"12345678" + content[size // 2 + 8 :])


def change_progress(checkpoint):
    path = checkpoint / "progress/metadata"
    path.write_text(path.read_text().replace('"stale": 0', '"stale": 4'))


DAMAGE = {
    "changed bytes": change_bytes,
    "changed progress": change_progress,
    "no arrays": lambda path: shutil.rmtree(path / "state/ocdbt.process_0"),
    "no manifest": lambda path: (path / "state/manifest.ocdbt").unlink(),
    "empty files": lambda path: [x.write_bytes(b"") for x in path.rglob("*") if x.is_file()],
    "empty folder": lambda path: (shutil.rmtree(path), path.mkdir()),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(tmp_path, caplog, damage):
    folder = save(tmp_path, [1, 2])
    DAMAGE[damage](tmp_path / "checkpoints/2")
    state, progress = checkpoints.restore_newest(folder, {"w": SHAPE})
    assert progress.step == 1
    np.testing.assert_array_equal(state["w"], tiny.normal(64, 64, seed=1))
    assert checkpoints.read_best(folder, lambda x: x.restore({"w": SHAPE}) and x.step) == 1
    assert caplog.text.count("Step 1 is used instead") == 2


def test_a_run_with_a_damaged_newest_checkpoint_ends_like_the_unbroken_one(
    translation_run, tmp_path, pairs_file
):
    run = shutil.copytree(translation_run, tmp_path / "run")
    change_bytes(run / "checkpoints/12")
    assert tiny.train("translation", run, pairs_file).scores == translation_run.scores
    assert tiny.state_bits(run) == tiny.state_bits(translation_run)
    assert len(list(run.glob("checkpoints/damaged-12-*/state"))) == 1


def test_the_latest_the_one_before_and_the_best_are_kept(tmp_path):
    assert checkpoints.saved_steps(save(tmp_path, [1, 2, 3, 4, 5], best=1)) == [5, 4, 1]


def test_nothing_is_deleted_for_a_checkpoint_that_does_not_read_back(tmp_path, monkeypatch):
    folder = save(tmp_path, [1, 2])
    monkeypatch.setattr(folder, "note_checkpoint", lambda: change_bytes(tmp_path / "checkpoints/3"))
    with (
        pytest.raises(tj.UserError, match="just been written"),
        Saver(folder, Progress(2)) as saver,
    ):
        saver.save({"w": jnp.asarray(tiny.normal(64, 64))}, Progress(3))
    assert checkpoints.saved_steps(folder) == [3, 2, 1]


def test_a_failed_request_is_not_taken_for_damage(tmp_path, monkeypatch):
    def unavailable(*_, **__):
        raise ValueError("UNAVAILABLE: HTTP response code: 503")

    folder = save(tmp_path, [1, 2])
    monkeypatch.setattr("orbax.checkpoint.PyTreeCheckpointHandler.restore", unavailable)
    with pytest.raises(StorageError, match="503"):
        checkpoints.restore_newest(folder, {"w": SHAPE})


def test_weights_are_checked_before_they_are_narrowed(tmp_path):
    folder, narrow = save(tmp_path, [1]), {"w": SHAPE.update(dtype=jnp.bfloat16)}
    expected = tiny.normal(64, 64, seed=1).astype(jnp.bfloat16)
    np.testing.assert_array_equal(Checkpoint(folder, 1).restore(narrow)["w"], expected, strict=True)
    change_bytes(tmp_path / "checkpoints/1")
    with pytest.raises(DamagedFileError):
        Checkpoint(folder, 1).restore(narrow)


@pytest.mark.parametrize(
    ("shape", "dtype"), [((), "int32"), ((3, 5), "bfloat16"), ((2, 3, 4), "f")]
)
def test_a_checksum_is_the_same_on_a_device_and_in_numpy(shape, dtype):
    array = np.asarray(100 * tiny.normal(*shape), jnp.dtype(dtype))
    assert checksums.checksum(array) == int(checksums._on_devices(array))


def test_a_checksum_tells_moved_rows_flipped_signs_and_zeros():
    array = tiny.normal(4, 4)
    variants = array, array[::-1], array.T, -array, array * np.float32([-1, -1, 1, 1]), array * 0
    assert len(set(map(checksums.checksum, variants))) == len(variants)


@pytest.mark.parametrize("name", ["Thesis [2027]/ende", "a::b", "what? *", "50% #1 {a,b} é"])
def test_a_runs_path_is_no_pattern(tmp_path, name):
    state, _ = checkpoints.restore_newest(save(tmp_path / name, [1]), {"w": SHAPE})
    np.testing.assert_array_equal(state["w"], tiny.normal(64, 64, seed=1))


def test_a_run_touches_no_neighbour_that_its_name_would_match(
    translation_run, tmp_path, pairs_file
):
    before = tiny.contents(shutil.copytree(translation_run, tmp_path / "lr1"))
    run = tiny.train("translation", tmp_path / "lr[1]", pairs_file)
    assert run.scores == translation_run.scores
    assert tiny.contents(tmp_path / "lr1") == before


def test_a_path_that_cannot_work_is_refused_before_the_data_is_read(tmp_path):
    with pytest.raises(tj.UserError, match="Checkpoints cannot be kept"):
        tiny.train("translation", tmp_path / "runs\\ende", tmp_path / "missing.tsv")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("paused", "busy", "bucket_bytes", "minutes"),
    [(0.1, 1, 0, 3), (12, 20, 0, 10), (1, 300, 0, 20), (1, 60, 81e9, 48.6), (1, 60, 900e9, 60)],
)
def test_the_interval_follows_from_what_a_save_costs(paused, busy, bucket_bytes, minutes):
    assert checkpoint_interval(paused, busy, bucket_bytes) == pytest.approx(60 * minutes)


def test_a_model_that_would_not_load_is_not_saved(tmp_path, pairs_file):
    settings = {"data.train": pairs_file, **tiny.SETTINGS}
    model = tiny.model(tj.EncoderDecoder)
    with pytest.raises(tj.UserError, match="could not be loaded again"):
        tj.prepare("translation", settings).save(model, tmp_path / "run")
    assert not (tmp_path / "run").exists()
