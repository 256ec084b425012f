"""Pushing, rolling back and pruning, through the routes."""

import io
import json
import shutil
import tarfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from app.cli.uploading import model_files
from app.config import parse_config
from app.errors import InvalidRequest
from app.gateway.queue import Ticket
from app.registry import adapter_folders
from app.registry.changes import PruneVersions, RevokeKey
from app.registry.disk_space import RESERVE_FILE
from app.registry.models import ConfiguredModels
from app.registry.store import CatalogStore
from app.registry.view import choose_target
from app.sources import pushed
from app.sources.adapter_files import adapter_digest
from tests.registry.in_process import MODELS, adapter_files, serving, zipped
from tests.servers import ROOT, eventually

ROUTER = {
    "router.json": b"{}",
    "head.safetensors": adapter_files(0)["adapter_model.safetensors"],
    "encoder/config.json": b"{}",
}


def push(admin, value, name="sql", **query):
    files = [("files", each) for each in adapter_files(value).items()]
    return admin.put(f"/v1/adapters/{name}", files=files, params=query)


def served(admin, model, headers=None, **body):
    body = {"model": model, "messages": [{"role": "user", "content": "Hi"}]} | body
    reply = admin.post("/v1/chat/completions", json=body, headers=headers)
    assert reply.status_code == 200, reply.text
    return admin.backend.requests[-1]


def stored(tmp_path):
    files = (path for path in tmp_path.rglob("*") if path.is_file() and path.name != RESERVE_FILE)
    return sorted(str(path.relative_to(tmp_path)) for path in files)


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


def test_pruning_keeps_the_rollback_target_and_what_a_key_names(admin):
    for value in range(1, 8):
        push(admin, value, promote=value <= 2)
    for name, model in {"team": "sql@3", "gone": "sql@4"}.items():
        admin.post("/v1/keys", json={"name": name, "models": [model]}).raise_for_status()
    admin.delete("/v1/keys/gone").raise_for_status()
    assert admin.post("/v1/adapters/sql/prune").json()["pruned"] == [4]
    assert admin.post("/v1/adapters/sql/prune", json={"keep": 0}).json()["pruned"] == [5, 6, 7]
    assert "a model of the key 'team'" in admin.post("/v1/adapters/sql/prune", json={"versions": [3]}).text
    assert admin.post("/v1/adapters/sql/rollback").json()["current"] == 1


def test_pruning_keeps_what_a_batch_waits_for(tmp_path):
    state = shutil.copytree(ROOT / "tests/compat/610e037/state", tmp_path / "state")  # a line waits for sql@1
    config = parse_config({"models": {"base": {"kind": "generator", "source": "org/base"}}})
    store = CatalogStore(ConfiguredModels(config), state)
    store.apply(RevokeKey("team"))
    with pytest.raises(InvalidRequest, match="the model of an unfinished batch"):
        store.apply(PruneVersions("sql", 0, (1,)))


def on(source):
    return MODELS | {"chat": MODELS["chat"] | {"source": source}}


def test_a_version_keeps_its_base_when_the_generators_source_changes(tmp_path):
    with serving(tmp_path, models=on("org/tiny-1b")) as admin:
        push(admin, 1), push(admin, 2, ignore_base_mismatch=True)
        assert [served(admin, f"sql@{n}").target.adapter.ignore_base_mismatch for n in (1, 2)] == [
            False,
            True,
        ]
    with serving(tmp_path, models=on("other/tiny-1b-AWQ")) as admin:
        assert not admin.registry.catalog_store.catalog.warnings
    with serving(tmp_path, models=on("org/tiny-1b-chat")) as admin:
        admin.post("/v1/keys", json={"name": "team"}).raise_for_status()
        [warning] = admin.registry.catalog_store.catalog.warnings
        assert "'chat' was 'org/tiny-1b', and 'chat' is now 'org/tiny-1b-chat'" in warning
        assert (
            served(admin, "sql").target.adapter.recorded_base.source == "org/tiny-1b"
        )  # a replica refuses it
        assert "'sql@1' cannot be served" in admin.post("/v1/adapters/sql/rollback").text
        assert push(admin, 2).json()["version"] == 2
        reply = admin.post("/v1/adapters/sql/promote", json={"version": 1, "ignore_base_mismatch": True})
        assert [each["base_source"] for each in reply.json()["versions"]] == ["org/tiny-1b-chat"] * 2


def test_released_versions_get_their_base_at_the_first_start(tmp_path):
    state = shutil.copytree(ROOT / "tests/compat/610e037/state", tmp_path / "state")
    for source in ("org/tiny-1b", "org/tiny-1b-chat"):
        config = parse_config({"models": {"base": {"kind": "generator", "source": source}}})
        catalog = CatalogStore(ConfiguredModels(config), state).catalog
        adapters = [catalog.adapter(name) for name in ("sql@1", "sql@2", "sql@3", "three")]
        assert {adapter.recorded_base.source for adapter in adapters} == {"org/tiny-1b"}
        assert len({id(adapter.recorded_base) for adapter in adapters}) == 1  # so it is sent only once
    assert sum("is now 'org/tiny-1b-chat'" in warning for warning in catalog.warnings) == 2


FILES = adapter_files(1)
CLUTTER = {"evil.py": b"1/0", "optimizer.pt": b"x", "adapter_model.bin": b"x", "README.md": b"x"}


@pytest.mark.parametrize(
    "body",
    [
        zipped(FILES),
        zipped(under("run/", FILES | CLUTTER | under("checkpoint-5/", adapter_files(2)))),
        zipped(under("my\u3000run/", FILES | {"Icon\r": b""}) | under("__MACOSX/my run/", FILES)),
        zipped(under("run\\", FILES)),
        tarred(under("./", FILES), ("latest", "/etc/passwd")),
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
        (zipped({"\xe9": b""}).replace(b"\xc3\xa9", b"\xff\xff"), 400, "The archive cannot be read"),
        (tarred(FILES, ("tokenizer.json", "/etc/passwd")), 400, "'tokenizer.json' is a link"),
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


def test_a_routers_spec_follows_its_version(admin):
    def spec():
        return admin.registry.catalog_store.catalog.specs["auto"]

    original = spec()
    admin.put("/v1/routers/auto", content=zipped(ROUTER), params={"promote": False}).raise_for_status()
    assert spec() == original
    admin.post("/v1/routers/auto/promote", json={"version": 1}).raise_for_status()
    assert spec().pushed_folder
    assert spec().replica_digest != original.replica_digest
    admin.post("/v1/routers/auto/rollback").raise_for_status()
    assert spec() == original
    admin.backend.labels, other = (
        ("a", "b"),
        zipped(ROUTER | {"head.safetensors": adapter_files(1)["adapter_model.safetensors"]}),
    )
    assert "no label 'other'" in admin.put("/v1/routers/auto", content=other).text
    admin.put("/v1/routers/auto?promote=false", content=other).raise_for_status()
    assert "no label 'other'" in admin.post("/v1/routers/auto/promote", json={"version": 2}).text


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


def test_a_waiting_request_gets_the_system_prompt_of_the_weights_that_answer_it(admin):
    push(admin, 1, system_prompt="One", max_concurrent_requests=1)
    queue, occupant = admin.registry.gateway.queues["chat"], Ticket("sql")
    admin.portal.call(queue.acquire, occupant)
    with ThreadPoolExecutor() as pool:
        waiting = [pool.submit(served, admin, name) for name in ("sql", "sql@1")]
        eventually(lambda: queue.queued == 2, pause=0.01)
        digests = [each["digest"] for each in push(admin, 2, system_prompt="Two").json()["versions"]]
        admin.portal.call(queue.release, occupant)
        assert all(each.result() for each in waiting)
    sent = {
        (each.target.adapter.digest, each.prompt.messages[0]["content"]) for each in admin.backend.requests
    }
    assert sent == {(digests[0], "One"), (digests[1], "Two")}


def test_vllms_unload_keeps_the_pushed_versions(admin):
    push(admin, 1)
    admin.post("/v1/unload_lora_adapter", json={"lora_name": "sql"}).raise_for_status()
    assert admin.get("/v1/models/sql").status_code == 404
    assert admin.post("/v1/adapters/sql/rollback").json()["current"] == 1
    assert served(admin, "sql").target.adapter.is_pushed


def test_the_command_sends_the_checkpoint_that_is_named(tmp_path):
    for name in ("adapter_config.json", "adapters.safetensors", "0000100_adapters.safetensors", "train.py"):
        (tmp_path / name).touch()
    for source in (tmp_path, tmp_path / "0000100_adapters.safetensors"):
        weights = source if source.is_file() else tmp_path / "adapters.safetensors"
        expected = {"adapter_config.json": tmp_path / "adapter_config.json", "adapters.safetensors": weights}
        assert model_files("adapter", source) == expected
