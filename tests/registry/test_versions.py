"""Pushing, rolling back and pruning, through the routes."""

import io
import json
import tarfile
from collections import Counter

import pytest

from app.registry import adapter_folders
from app.registry.view import choose_target
from app.sources import pushed
from app.sources.adapter_files import adapter_digest
from tests.registry.in_process import MODELS, adapter_files, serving, zipped

ROUTER = {"router.json": b"{}", "head.safetensors": b"x", "encoder/config.json": b"{}"}


def push(admin, value, name="sql", **query):
    files = [("files", each) for each in adapter_files(value).items()]
    return admin.put(f"/v1/adapters/{name}", files=files, params=query)


def served(admin, model, headers=None, **body):
    body = {"model": model, "messages": [{"role": "user", "content": "Hi"}]} | body
    reply = admin.post("/v1/chat/completions", json=body, headers=headers)
    assert reply.status_code == 200, reply.text
    return admin.backend.requests[-1]


def stored(tmp_path):
    return sorted(str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*") if path.is_file())


def tarred(files, *links):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w:gz") as archive:
        for name, content in files.items():
            (entry := tarfile.TarInfo(name)).size = len(content)
            archive.addfile(entry, io.BytesIO(content))
        for name, target in links:
            entry = tarfile.TarInfo(name)
            entry.type, entry.linkname = tarfile.SYMTYPE, target
            archive.addfile(entry)
    return buffer.getvalue()


def under(folder, files):
    return {folder + name: content for name, content in files.items()}


def test_rolling_back_twice_goes_two_back_with_each_versions_settings(admin):
    digests = [push(admin, n, system_prompt=f"Be {n}").json()["versions"][-1]["digest"] for n in range(3)]
    for number in (2, 1):
        assert admin.post("/v1/adapters/sql/rollback").json()["current"] == number
        request = served(admin, "sql")
        assert request.target.adapter.digest == digests[number - 1]
        assert request.prompt.messages[0]["content"] == f"Be {number - 1}"
    assert "No other version" in admin.post("/v1/adapters/sql/rollback").text
    assert served(admin, "sql@3").target.adapter.digest == digests[2]
    assert "sql@1, sql@2, sql@3" in admin.get("/v1/models/sql@4").text


def test_the_same_files_keep_their_number_and_no_number_is_given_twice(admin):
    assert [push(admin, value).json()["version"] for value in (1, 2, 1)] == [1, 2, 1]
    admin.delete("/v1/adapters/sql").raise_for_status()
    assert push(admin, 3).json()["version"] == 3


def test_a_version_that_is_not_promoted_is_served_only_by_its_number(admin):
    assert push(admin, 1, promote=False).json()["current"] is None
    assert admin.get("/v1/models/sql").status_code == 404
    assert served(admin, "sql@1").target.adapter.is_pushed
    assert admin.put("/v1/aliases/sql", json={"targets": {"chat": 1}}).status_code == 400
    admin.post("/v1/adapters/sql/promote", json={"version": 1}).raise_for_status()
    assert served(admin, "sql").target.adapter == served(admin, "sql@1").target.adapter


def test_the_configs_adapter_is_version_0_while_its_folder_lasts(tmp_path, monkeypatch):
    monkeypatch.setattr(adapter_folders, "STABLE_AFTER_S", 0)
    (own := tmp_path / "own").mkdir()
    for name, content in adapter_files(0).items():
        (own / name).write_bytes(content)
    models = MODELS | {"chat": MODELS["chat"] | {"adapters": {"sql": str(own)}}}
    with serving(tmp_path / "state", models=models) as admin:
        assert served(admin, "sql@0").target.adapter.source == str(own)
        assert push(admin, 1).json()["previous"] == 0
    with serving(tmp_path / "state", models=models) as admin:
        assert served(admin, "sql").target.adapter.is_pushed
        admin.post("/v1/adapters/sql/rollback").raise_for_status()
        assert served(admin, "sql").target.adapter.source == str(own)
        push(admin, 1)
        (own / "adapter_config.json").unlink()
        assert "Version 0 of 'sql' cannot be served" in admin.post("/v1/adapters/sql/rollback").text
        assert served(admin, "sql").target.adapter.is_pushed


def test_pruning_keeps_what_is_in_use_and_files_that_another_name_has(admin, tmp_path):
    for value in range(1, 7):
        push(admin, value)
    push(admin, 3, "copy")
    admin.put("/v1/aliases/prod", json={"targets": {"sql@1": 1}}).raise_for_status()
    admin.post("/v1/adapters/sql/promote", json={"version": 2})
    assert admin.post("/v1/adapters/sql/prune", json={"keep": 1}).json()["pruned"] == [3, 4, 5]
    assert len(list(tmp_path.glob("state/versions/*"))) == 4
    for number, cause in ((1, "a target of 'prod'"), (2, "the current version"), (3, "no pushed version 3")):
        assert cause in admin.post("/v1/adapters/sql/prune", json={"versions": [number]}).text
    assert admin.post("/v1/adapters/sql/rollback").json()["current"] == 6


FILES = adapter_files(1)
CLUTTER = {"evil.py": b"1/0", "optimizer.pt": b"x", "adapter_model.bin": b"x", "README.md": b"x"}


@pytest.mark.parametrize(
    "body",
    [
        zipped(FILES),
        zipped(under("run/", FILES | CLUTTER | under("checkpoint-5/", adapter_files(2)))),
        zipped(under("my run/", FILES) | under("__MACOSX/my run/", FILES)),
        zipped(under("run\\", FILES)),
        tarred(under("./", FILES), ("tokenizer.json", "/etc/passwd")),
        tarred(under("/home/trainer/run/", FILES)),
    ],
    ids=["plain", "trainer", "macOS", "Windows", "link", "absolute"],
)
def test_an_archive_gives_the_same_version_as_its_files(admin, tmp_path, body):
    digest = push(admin, 1).json()["versions"][0]["digest"]
    before = stored(tmp_path)
    assert admin.put("/v1/adapters/sql", content=body).json()["version"] == 1
    assert admin.put("/v1/adapters/sql", files={"files": ("a.zip", body)}).json()["version"] == 1
    assert stored(tmp_path) == before
    assert adapter_digest(tmp_path / "state/versions" / digest) == digest


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        (b"", 400, "no adapter_config.json"),
        (zipped(under("../../", FILES)), 400, "no path inside the upload"),
        (zipped({"adapter_config.json": b"{}"}), 400, "The upload has no adapter_model.safetensors"),
        (zipped(FILES | {"adapter_config.json": b"{"}), 400, "adapter_config.json is damaged"),
        (zipped(under("checkpoint-1/", FILES) | under("checkpoint-2/", FILES)), 400, "checkpoint-1, check"),
        (tarred(FILES | {"x": bytes(range(256)) * 999})[:-400], 400, "The archive cannot be read"),
        (b"GGUF" + bytes(100), 400, "no LoRA adapter"),
        (zipped(FILES | {"tokenizer.model": bytes(2**21)}), 413, "Unpacked, the upload is over"),
        (bytes(2**21), 413, "max_upload_mib"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_upload_names_its_cause_and_leaves_nothing(tmp_path, body, status, cause):
    with serving(tmp_path / "a/b/state", max_upload_mib=1) as admin:
        push(admin, 2)
        before = stored(tmp_path), admin.get("/v1/adapters").json()
        for content in (body, iter([body])):  # the second declares no length
            reply = admin.put("/v1/adapters/sql", content=content)
            assert (reply.status_code, cause in reply.text) == (status, True), reply.text
            assert str(tmp_path) not in reply.text
        assert (stored(tmp_path), admin.get("/v1/adapters").json()) == before


def test_a_version_that_no_replica_loads_is_not_kept(admin, tmp_path):
    admin.backend.refuses = True
    assert push(admin, 1).json()["error"]["message"] == "adapter_model.safetensors does not fit."
    assert (stored(tmp_path), admin.get("/v1/adapters").json()["data"]) == ([], [])


def test_only_the_admin_can_push_and_only_to_a_free_name(admin, tmp_path):
    assert (
        admin.put("/v1/adapters/x", content=zipped(FILES), headers={"Authorization": ""}).status_code == 401
    )
    assert "taken" in push(admin, 1, "embed").text
    assert admin.put("/v1/routers/chat", content=zipped(ROUTER)).status_code == 404
    assert stored(tmp_path) == []


def test_a_router_is_reloaded_for_each_change_of_version(admin):
    def desired():
        catalog = admin.registry.stores.catalog.catalog
        return catalog.desired_load_id("auto"), "auto" in catalog.router_folders

    admin.put("/v1/routers/auto", content=zipped(ROUTER), params={"promote": False}).raise_for_status()
    assert desired() == (0, False)
    admin.post("/v1/routers/auto/promote", json={"version": 1}).raise_for_status()
    assert desired() == (1, True)
    admin.post("/v1/routers/auto/rollback").raise_for_status()
    assert desired() == (2, False)
    admin.backend.labels = ("a", "b")
    assert "no label 'other'" in admin.put("/v1/routers/auto", content=zipped(ROUTER)).text


@pytest.mark.parametrize(
    "module",
    [{"type": "os.system", "path": ""}, {"type": "sentence_transformers.models.Pooling", "path": "../.."}],
)
def test_a_pushed_router_can_name_no_code_and_no_other_folder(admin, module):
    files = ROUTER | {"encoder/modules.json": json.dumps([module])}
    assert "runs no code" in admin.put("/v1/routers/auto", content=zipped(files)).text


def test_a_node_without_the_folder_downloads_it_once_and_checks_it(admin, tmp_path, monkeypatch):
    digest, calls = push(admin, 1).json()["versions"][0]["digest"], []

    def download(_, folder):
        folder.mkdir()
        for name, content in adapter_files(len(calls)).items():
            (folder / name).write_bytes(content)
        calls.append(folder)

    monkeypatch.setenv("ROUNDHOUSE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(pushed, "download", download)
    with pytest.raises(Exception, match="not those that were pushed"):
        pushed.fetch_pushed(f"/elsewhere/{digest}")
    assert {adapter_digest(pushed.fetch_pushed(f"/elsewhere/{digest}")) for _ in range(3)} == {digest}
    assert len(calls) == 2


@pytest.mark.parametrize(
    "session",
    [
        lambda name: {"user": name},
        lambda name: {"prompt_cache_key": name},
        lambda name: {"metadata": {"user_id": name}},
        lambda name: {"headers": {"X-Session-Id": name}, "user": "shared"},
    ],
)
def test_an_alias_keeps_a_session_on_one_target(admin, session):
    push(admin, 1), push(admin, 2)
    admin.put("/v1/aliases/prod", json={"targets": {"sql@1": 1, "sql@2": 1}})
    seen = {
        frozenset(served(admin, "prod", **session(name)).target.model for _ in range(4))
        for name in "abcdefgh"
    }
    assert seen == {frozenset(["sql@1"]), frozenset(["sql@2"])}
    [alias] = admin.get("/v1/aliases").json()["data"]
    assert [sum(target[key] for target in alias["targets"]) for key in ("requests", "errors")] == [32, 0]


def test_sessions_follow_the_weights_and_move_only_to_a_growing_canary():
    before, after = (
        [choose_target("prod", {"old": 100 - share, "new": share, "off": 0}, str(n)) for n in range(4000)]
        for share in (10, 50)
    )
    moves = Counter(zip(before, after, strict=True))
    assert moves.keys() == {("old", "old"), ("old", "new"), ("new", "new")}
    assert 340 < before.count("new") < 460 and 1900 < after.count("new") < 2100
