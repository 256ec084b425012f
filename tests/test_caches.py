"""The bounds on the caches under ROUNDHOUSE_CACHE."""

import os
import stat
import tempfile
import time
from unittest.mock import patch

import numba
import pytest
from numba.core.caching import IndexDataCacheFile

from app.kernels.cpu import jit, weight_cache
from app.sources import cache_entry, cache_folder, caches, hold, pushed
from app.sources.folders import cache_warning

DAY = 86400


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ROUNDHOUSE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("ROUNDHOUSE_CACHE_GB", str(2.5 / 1024))


def age(path, seconds):
    os.utime(path, (time.time() - seconds,) * 2)
    return path


def entry(purpose, name, idle_s, mib=1):
    (folder := cache_folder(purpose) / name).mkdir()
    (folder / "data").write_bytes(os.urandom(mib * 2**20))
    return age(folder, idle_s)


@pytest.mark.parametrize("purpose", caches.LIMITS_GB)
def test_a_new_entry_makes_room_by_deleting_the_least_recently_used(purpose):
    entries = [entry(purpose, f"{days:032x}", days * DAY) for days in (1, 2, 3, 4)]
    cache_entry(purpose, entries[3].name)
    cache_entry(purpose, "f" * 32)
    assert sorted(cache_folder(purpose).iterdir()) == [entries[0], entries[3]]


def test_what_is_in_use_or_is_the_users_stays_and_what_is_old_goes():
    kept = [
        hold(entry("weights", "a" * 32, 99 * DAY, mib=3)),
        entry("weights", "b" * 32, 60, mib=3),
        entry("weights", "my-model", 99 * DAY),
        entry("weights", "unfinished-12345678", 3600),
    ]
    entry("weights", "unfinished-abcdefgh", 2 * DAY)
    entry("weights", "c" * 32, 31 * DAY, mib=0)
    caches.trim("weights")
    assert sorted(cache_folder("weights").iterdir()) == kept


def test_the_last_model_stays_whatever_its_size():
    model = entry("weights", "a" * 32, DAY, mib=3)
    caches.trim("weights")
    assert model.exists()


def test_packed_weights_that_a_model_is_long_loaded_without_are_deleted():
    folder = entry("weights", "a" * 32, 0, mib=0)
    (folder / "data").unlink()
    for name, days in {"old.json": 90, "old.0.npy": 90, "used.json": 40, "used.0.npy": 90}.items():
        (folder / name).touch()
        age(folder / name, days * DAY)
    weight_cache.entry_path(folder.name, [])
    assert sorted(path.name for path in folder.iterdir()) == ["used.0.npy", "used.json"]


def test_a_node_deletes_its_copies_of_pruned_versions_and_no_other_servers(tmp_path, monkeypatch):
    contents = {}
    for text in "ab":
        (tmp_path / text).mkdir()
        (tmp_path / text / "file").write_text(text)
        contents[pushed.folder_digest(tmp_path / text)] = text
    monkeypatch.setattr(pushed, "download", lambda digest, to: (to / "file").write_text(contents[digest]))
    kept, pruned = contents
    copies = [pushed.fetch_pushed(f"/{name}") for name in (f"a/{kept}", f"a/{pruned}", f"b/{pruned}")]
    assert {stat.S_IMODE(path.stat().st_mode) for path in (copies[0], tmp_path / "cache")} == {0o700}
    pushed.delete_pruned_copies(lambda: ("/a", {kept}))
    assert [copy.exists() for copy in copies] == [True, False, True]


def test_a_kernel_runs_though_it_cannot_be_cached_and_is_cached_once_it_can(tmp_path, monkeypatch):
    def twice(x):
        return 2 * x

    monkeypatch.setattr(jit, "_CACHE", tmp_path)
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    with patch.object(IndexDataCacheFile, "_save_data", side_effect=OSError(28, "No space left on device")):
        assert (jit.kernel(twice)(21), list(tmp_path.rglob("*.nb?"))) == (42, [])
    assert (jit.kernel(twice)(21), len(list(tmp_path.rglob("*.nb?")))) == (42, 2)


def test_a_cache_that_cannot_be_written_is_named_and_conversions_go_elsewhere(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("ROUNDHOUSE_CACHE", str(tmp_path / "file/cache"))
    assert str(tmp_path / "file/cache") in cache_warning()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    folder = cache_entry("gguf", "a" * 32).parent
    assert folder.parent == tmp_path
    folder.chmod(0o777)  # others could have put a model there
    assert cache_entry("gguf", "a" * 32).parent != folder
