"""`roundhouse backup` and `restore`, on the real stores."""

import argparse
import gzip
import io
import json
import os
import shutil
import sqlite3
import tarfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from unittest.mock import Mock

import pytest

from app.cli.commands import backup, restore
from app.errors import LoadError, RoundhouseError
from app.registry.backups import archive, store
from app.registry.backups.store import backup_chunks
from app.registry.database import Database
from app.registry.state_dir import SAVED, StateDirLock, default_state_dir
from tests.registry.in_process import bearer, serving
from tests.registry.test_batches import finish, line, sdk, start
from tests.registry.test_versions import push, served
from tests.servers import FAR, ROOT, serve_file


def run(command, words):
    command.configure(parser := argparse.ArgumentParser())
    command.run(parser.parse_args(words.split()))


def contents(folder):
    """Every saved file's bytes, and the database as SQL."""
    paths = [path for path in Path(folder).rglob("*") if path.relative_to(folder).parts[0] in SAVED]
    found = {str(path.relative_to(folder)): path.read_bytes() for path in paths if path.is_file()}
    with closing(sqlite3.connect(f"{folder}/state.db")) as connection:
        settings = [
            connection.execute(f"PRAGMA {each}").fetchone() for each in ("user_version", "auto_vacuum")
        ]
        return found | {"state.db": (sorted(connection.iterdump()), settings)}


@pytest.fixture
def saved(admin, tmp_path, monkeypatch):
    """A backup, `b.tar`, of the running server in `state`, which has two versions and a key."""
    monkeypatch.chdir(tmp_path)
    for value in (1, 2):
        push(admin, value).raise_for_status()
    key = admin.post("/v1/keys", json={"name": "team"}).json()["key"]
    run(backup, "b.tar --state-dir state")
    return key


def test_a_restored_server_has_all_that_was_saved(admin, saved, tmp_path, capsys):
    batch, results, _ = finish(client := sdk(admin), start(client, line("a")))
    with Database(tmp_path / "state").write() as connection:
        connection.execute("CREATE TABLE of_a_later_release AS SELECT 7")
    Path("state/.env").write_text("not the server's")
    run(backup, "b.tar --state-dir state --replace")
    assert "does not use them: .env." in capsys.readouterr().err
    assert not list(Path("state/uploads").iterdir())

    run(restore, "b.tar --state-dir other")
    assert contents("other").keys() == contents("state").keys()
    assert "of_a_later_release" in str(contents("other")["state.db"])
    assert not any(path.stat().st_mode & 0o077 for path in (Path("b.tar"), *Path().glob("other/**/*")))
    fingerprint = served(admin, "sql@1").target.fingerprint
    with serving(tmp_path / "other") as restored:
        target = served(restored, "sql@1", bearer(saved)).target
        assert target.fingerprint == fingerprint
        assert target.adapter.source.startswith(str(tmp_path / "other"))
        assert finish(sdk(restored), batch)[1] == results


@pytest.mark.parametrize("has_links", [True, False])
def test_a_backup_keeps_what_is_deleted_while_it_is_read(admin, saved, tmp_path, monkeypatch, has_links):
    monkeypatch.setattr(archive, "CHUNK_BYTES", 300)
    if not has_links:
        monkeypatch.setattr(os, "link", Mock(side_effect=PermissionError))
    file = sdk(admin).files.create(file=("in.jsonl", b"x" * 512), purpose="batch")
    before, chunks = contents("state"), backup_chunks(Database(tmp_path / "state"))
    first = next(chunks)
    for reply in (admin.delete("/v1/adapters/sql"), admin.delete(f"/v1/files/{file.id}"), push(admin, 3)):
        reply.raise_for_status()
    Path("b.tar").write_bytes(first + b"".join(chunks))
    run(restore, "b.tar --state-dir other")
    assert contents("other") == before


def test_every_backup_is_whole_amid_pushes_and_deletions(admin, saved):
    def churn():
        for value in range(3, 18):
            push(admin, value % 4).raise_for_status()
            admin.post("/v1/adapters/sql/prune", json={"keep": 0}).raise_for_status()
            client.files.delete(client.files.create(file=("in.jsonl", b"x"), purpose="batch").id)

    client = sdk(admin)
    with ThreadPoolExecutor(1) as thread:
        changes = thread.submit(churn)
        while True:
            run(backup, "b.tar --state-dir state --replace")  # it fails if a version or a file is not whole
            if changes.done():
                break
        changes.result()


def test_the_route_needs_the_admin_key_and_leaves_nothing_behind(admin, saved):
    assert admin.get("/v1/backup", headers=bearer(saved)).status_code == 401
    Path("b.tar").write_bytes(admin.get("/v1/backup").content)
    run(restore, "b.tar --state-dir other")
    assert contents("other") == contents("state")
    assert not list(Path("state/uploads").iterdir())


def test_an_abandoned_download_is_swept(admin, saved, monkeypatch):
    backups = admin.registry.stores.backups
    assert backups.read("id", is_first=True)
    monkeypatch.setattr(store, "_ABANDONED_AFTER_S", -1)
    backups.sweep()
    assert not list(Path("state/uploads").iterdir())
    with pytest.raises(RoundhouseError, match="cut short"):
        backups.read("id", is_first=False)


def test_damage_on_the_server_is_reported_and_replaces_no_backup(admin, saved, capsys):
    good, digest = Path("b.tar").read_bytes(), served(admin, "sql@1").target.adapter.digest
    Path(f"state/versions/{digest}/adapter_config.json").write_text("[]")  # of the same size
    file = sdk(admin).files.create(file=("in.jsonl", b"x"), purpose="batch")
    Path("state/files", file.id).unlink()
    with pytest.raises(SystemExit, match="3"):
        run(backup, "c.tar --state-dir state")
    assert f"server's disk: sql@1, {file.id}." in capsys.readouterr().err
    for options, message in [("", "exists"), ("--replace", "so it was kept")]:
        with pytest.raises(RoundhouseError, match=message):
            run(backup, f"b.tar --state-dir state {options}")
    assert Path("b.tar").read_bytes() == good and not list(Path().glob("unfinished*"))


def test_existing_state_is_never_lost(admin, saved, tmp_path):
    push(admin, 3).raise_for_status()
    shutil.copytree("state", "newer")
    newer = contents("newer")
    with pytest.raises(RoundhouseError, match="already holds a server's state"):
        run(restore, "b.tar --state-dir newer")
    with (
        closing(StateDirLock(tmp_path / "newer", "server")),
        pytest.raises(LoadError, match="Another server"),
    ):
        run(restore, "b.tar --state-dir newer --replace")
    assert contents("newer") == newer
    run(restore, "b.tar --state-dir newer --replace")
    [aside] = Path("newer").glob("replaced-*")
    assert contents(aside) == newer and len(list(Path("newer/versions").iterdir())) == 2


def test_no_server_starts_on_half_a_restore(saved, tmp_path, monkeypatch):
    rename = Path.rename
    with monkeypatch.context() as patch, pytest.raises(LoadError, match="Cannot restore"):
        patch.setattr(Path, "rename", lambda path, to: rename(path, "no/folder" if path.is_dir() else to))
        run(restore, "b.tar --state-dir other")
    with pytest.raises(LoadError, match="has not finished"):
        StateDirLock(tmp_path / "other", "server")
    run(restore, "b.tar --state-dir other --replace")
    StateDirLock(tmp_path / "other", "server").close()


def with_member(content, name, edit=lambda manifest: manifest):
    """Return a backup with a further empty file, which its manifest lists."""
    with tarfile.open(fileobj=io.BytesIO(content)) as old:
        files = {member.name: old.extractfile(member).read() for member in old} | {name: b""}
    manifest = json.loads(files[archive.MANIFEST])
    manifest["sha256"][name] = "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855"
    files[archive.MANIFEST] = json.dumps(edit(manifest)).encode()
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as new:
        for each, data in files.items():
            (member := tarfile.TarInfo(each)).size = len(data)
            new.addfile(member, io.BytesIO(data))
    return buffer.getvalue()


def test_a_bad_backup_changes_nothing(saved):
    good = Path("b.tar").read_bytes()
    shutil.copytree("state", "other")
    before = contents("other")
    cases = [
        (b"", "no whole tar file"),
        (good[: len(good) // 2], "no whole tar file"),
        (gzip.compress(good)[:-400], "no whole tar file"),
        (good[: good.index(archive.MANIFEST.encode())], "does not end with a manifest"),
        (good.replace(b'"team"', b'"tean"'), "state.db is not as it was saved"),
        (with_member(good, "files/../../outside"), "is no file of a `state_dir`"),
        (
            with_member(good, "files/a", lambda each: each | {"sha256": {}}),
            "its manifest and its files differ",
        ),
        (with_member(good, "files/a", lambda each: {"roundhouse_backup": 2}), "has format 2"),
    ]
    for content, message in cases:
        Path("bad.tar").write_bytes(content)
        for options in ("--dry-run", "--state-dir other --replace"):
            with pytest.raises(LoadError, match=message):
                run(restore, f"bad.tar {options}")
    assert contents("other") == before and not list(Path("other").glob("*-*"))


def test_a_compressed_backup_goes_where_its_config_would_look(saved, tmp_path, monkeypatch):
    monkeypatch.setenv("ROUNDHOUSE_DATA", str(tmp_path / "data"))
    Path("b.tgz").write_bytes(gzip.compress(Path("b.tar").read_bytes()))
    (config := tmp_path / "my.yaml").write_text(json.dumps(serve_file(FAR)))
    run(restore, "b.tgz my.yaml")
    assert contents(default_state_dir(str(config), "roundhouse")) == contents("state")


def test_an_earlier_releases_state_is_saved_as_it_is(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(old := ROOT / "tests/compat/610e037/state", "state")
    shutil.copytree(old, "untouched")
    run(backup, "b.tar --state-dir state")
    run(restore, "b.tar --state-dir other")
    assert contents("other") == contents("state") == contents("untouched")


def test_a_folder_without_state_is_refused(tmp_path):
    with pytest.raises(LoadError, match="is no `state_dir`"):
        run(backup, f"{tmp_path}/b.tar --state-dir {tmp_path}")
    assert not list(tmp_path.iterdir())
