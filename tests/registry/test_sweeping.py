"""What the registry deletes from `state_dir` by itself, and what it never does."""

import os
import shutil
import time

import pytest

from app.registry import storage
from app.registry.batches.store import KEEP_ENDED_S
from tests.registry.in_process import adapter_files, serving, zipped
from tests.registry.test_batches import finish, line, sdk, start
from tests.registry.test_versions import push, served, stored


@pytest.fixture
def sweep(monkeypatch):
    """Gives a function that sweeps as if some seconds had passed."""
    monkeypatch.setattr(storage, "SWEEP_PERIOD_S", 0)

    def sweep(admin, seconds):
        later = time.time() + seconds
        with monkeypatch.context() as patch:
            patch.setattr(time, "time", lambda: later)
            admin.registry.scan()

    return sweep


def test_the_users_own_files_are_never_deleted(admin, tmp_path, sweep):
    folders = [tmp_path / "state" / each for each in ("versions", "uploads", "files")]
    own = [folder / name / "notes.txt" for folder in folders for name in ("mine", "a" * 32)]
    for path in own:
        path.parent.mkdir(parents=True)
        path.touch()
        os.utime(path.parent, (0, 0))
    push(admin, 1).raise_for_status()
    admin.post("/v1/keys", json={"name": "team"}).raise_for_status()
    admin.delete("/v1/adapters/sql").raise_for_status()
    sweep(admin, 10**8)
    assert sorted(path for folder in folders for path in folder.rglob("*") if path.is_file()) == sorted(own)


def test_an_older_database_deletes_no_newer_weights(tmp_path, sweep):
    state = tmp_path / "state"
    with serving(state) as admin:
        push(admin, 1)
        shutil.copyfile(state / "state.db", tmp_path / "backup")
        push(admin, 2)
    before = stored(state)
    shutil.copyfile(tmp_path / "backup", state / "state.db")
    with serving(state) as admin:
        admin.post("/v1/keys", json={"name": "team"}).raise_for_status()
        admin.backend.refuses = True
        assert push(admin, 2).status_code == 400
        sweep(admin, 10**8)
    assert stored(state) == before


def test_what_a_crash_left_of_a_push_is_deleted_once_it_is_old(tmp_path, sweep):
    state = tmp_path / "state"
    with serving(state) as admin:
        push(admin, 1)
        before, stores = stored(state), admin.registry.stores
        for value in (1, 2):
            stores.uploads.write(f"id{value}", 0, 0, zipped(adapter_files(value)))
            version = stores.uploads.unpack("adapter", f"id{value}", [""])
            admin.registry.catalog_store.versions.hold(f"id{value}", version)
    with serving(state) as admin:
        unfinished = stored(state)
        sweep(admin, 60)  # another registry may be at work on it
        assert stored(state) == unfinished != before
        sweep(admin, 7200)
        assert stored(state) == before
        assert served(admin, "sql").target.adapter.is_pushed


def test_an_expired_file_is_deleted_without_any_request(admin, tmp_path, sweep):
    files, expiry = sdk(admin).files, {"anchor": "created_at", "seconds": 3600}
    kept = files.create(file=("a", b"a"), purpose="batch")
    files.create(file=("b", b"b"), purpose="batch", expires_after=expiry)
    sweep(admin, 3500)
    assert len(stored(tmp_path / "state/files")) == 2
    sweep(admin, 3700)
    assert stored(tmp_path / "state/files") == [kept.id]


def test_an_ended_batch_is_forgotten_once_it_is_old_and_its_results_are_gone(admin, sweep):
    client = sdk(admin)
    kept, gone = (finish(client, start(client, line("a")))[0] for _ in range(2))
    client.files.delete(gone.output_file_id)
    sweep(admin, KEEP_ENDED_S - 60)
    assert len(list(client.batches.list())) == 2
    sweep(admin, KEEP_ENDED_S + 60)
    assert [batch.id for batch in client.batches.list()] == [kept.id]


def test_sweeping_creates_nothing(admin, tmp_path, sweep):
    sweep(admin, 0)
    assert stored(tmp_path) == []
