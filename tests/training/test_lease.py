import time

import pytest

from transformer_jax.errors import UserError
from transformer_jax.training import lease
from transformer_jax.training.lease import Lease
from transformer_jax.utils.storage import Folder


@pytest.fixture(params=["disk", "bucket"])
def folder(request, tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "BEAT_SECONDS", 0.1)
    return Folder(tmp_path if request.param == "disk" else f"memory://{tmp_path.name}")


@pytest.mark.parametrize("machine", ["here", "elsewhere"])
def test_a_live_holder_blocks_the_next_until_it_releases(folder, monkeypatch, machine):
    monkeypatch.setattr(lease, "_machine", lambda: "here")
    first = Lease(folder)
    first.acquire()
    monkeypatch.setattr(lease, "_machine", lambda: machine)
    second = Lease(folder)
    with pytest.raises(UserError, match="Another trainer"):
        second.acquire()
    second.release()
    first.check()
    first.release()
    second.acquire()
    second.release()
    assert not folder.has(lease.NAME)


@pytest.mark.parametrize("left", [b'{"machine": "a lost VM", "token": "x"}', b""])
def test_a_holder_that_died_elsewhere_blocks_nobody(folder, left):
    folder.write(lease.NAME, left)
    newcomer = Lease(folder)
    newcomer.acquire()
    assert folder.read(lease.NAME) != left
    newcomer.release()


def test_a_holder_that_was_taken_for_dead_notices_and_leaves_the_lease(folder, monkeypatch):
    monkeypatch.setattr(lease, "BEAT_SECONDS", 0.3)
    sleeper = Lease(folder)
    sleeper.acquire()
    folder.write_json(lease.NAME, {"token": "the newcomer's"})
    time.sleep(0.4)
    with pytest.raises(UserError, match="Another trainer"):
        sleeper.check()
    sleeper.release()
    assert folder.read_json(lease.NAME) == {"token": "the newcomer's"}
