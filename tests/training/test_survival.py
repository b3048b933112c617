"""Real processes, killed and starved of disk."""

import random
import signal
import time
from pathlib import Path

import pytest

import transformer_jax as tj
from tests import tiny
from tests.forking import Fork

STEPS = 400
CHANGES = {"train.steps": STEPS, "train.eval_every": 50, "train.average": 0.9, "train.patience": 0}


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, documents_file):
    return tiny.train("language-model", tmp_path_factory.mktemp("whole"), documents_file, CHANGES)


def start(out, data, changes=None):
    command = tiny.arguments("language-model", out, data, CHANGES | (changes or {}))
    return Fork("-m", "transformer_jax", *command)


def wait_until(condition, process):
    deadline = time.monotonic() + 300
    while not condition():
        assert process.poll() is None, process.communicate()[1]
        assert time.monotonic() < deadline
        time.sleep(0.002)


def last_logged(out):
    path = Path(out, "metrics.jsonl")
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return 2 * len(lines)


def assert_ends_like(unbroken, out, data):
    run = tiny.train("language-model", out, data, CHANGES)
    assert tiny.losses(run) == tiny.losses(unbroken)
    assert tiny.state_bits(run) == tiny.state_bits(unbroken)
    assert run.scores == unbroken.scores


def test_twenty_sigkills_change_no_bit(unbroken, tmp_path, documents_file):
    rng, during_a_save = random.Random(0), 0

    def saving():
        return any(tmp_path.glob("checkpoints/*tmp*"))

    for kill in range(20):
        process = start(tmp_path, documents_file, {"train.checkpoint_every": 3})
        if kill:
            goal = last_logged(tmp_path) + rng.randrange(1, 10)
            wait_until(lambda goal=goal: last_logged(tmp_path) >= goal, process)
        else:
            wait_until((tmp_path / "config.yaml").exists, process)
        if kill % 2:
            wait_until(saving, process)
        time.sleep(rng.uniform(0, 0.02 if kill % 2 else 0.2))
        process.kill()
        tiny.finish(process, -signal.SIGKILL)
        during_a_save += saving()
    assert during_a_save >= 3
    assert 20 < tiny.latest_step(tmp_path) < STEPS
    assert_ends_like(unbroken, tmp_path, documents_file)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_saves_and_stops(unbroken, tmp_path, documents_file, number):
    process = start(tmp_path, documents_file, {"train.checkpoint_every": 7})
    wait_until(lambda: last_logged(tmp_path) >= 10, process)
    process.send_signal(signal.SIGSTOP)
    with pytest.raises(tj.UserError, match="Another trainer"):
        tiny.train("language-model", tmp_path, documents_file, CHANGES)
    process.send_signal(number)
    process.send_signal(signal.SIGCONT)
    _, log = tiny.finish(process, 128 + number)
    assert f"Saved step {tiny.latest_step(tmp_path)} and stopped" in log
    assert "Traceback" not in log
    assert_ends_like(unbroken, tmp_path, documents_file)


SMALL_FILES_ONLY = """
import jax, resource, sys
jax.config.update("jax_persistent_cache_min_compile_time_secs", 1e9)  # Other tests read the cache.
resource.setrlimit(resource.RLIMIT_FSIZE, (16_000, 16_000))
from transformer_jax.cli import main
main(sys.argv[1:])
"""


def test_a_save_that_fails_fails_the_run_and_leaves_the_last_checkpoint(tmp_path, documents_file):
    """A limit on file sizes makes writes fail as a full disk does, and needs no privileges."""
    run = tiny.train("language-model", tmp_path, documents_file)
    before, longer = tiny.state_bits(run), {"train.steps": 24}
    command = tiny.arguments("language-model", tmp_path, documents_file, longer)
    _, log = tiny.finish(Fork("-c", SMALL_FILES_ONLY, *command), 2)
    assert "Could not save a checkpoint" in log.splitlines()[-1]
    assert "Traceback" not in log
    assert tiny.state_bits(run) == before
    assert tiny.train("language-model", tmp_path, documents_file, longer).scores["step"] == 24
