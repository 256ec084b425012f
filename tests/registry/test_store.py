import json
import shutil
import sqlite3
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import save_file

from app.config import parse_config
from app.errors import InvalidRequest, LoadError, ModelNotFound, ModelUnavailable
from app.messages import BaseIdentity
from app.registry import adapter_folders
from app.registry.catalog import AdapterEntry
from app.registry.changes import (
    RegisterAdapter,
    SetAlias,
    SetLoaded,
    SetPower,
    SetRouting,
    UnregisterAdapter,
)
from app.registry.models import ConfiguredModels
from app.registry.store import CatalogStore
from tests.compat.recordings import differences
from tests.servers import ROOT


def save(folder, value):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "adapter_config.json").write_text("{}")
    save_file({"w": np.full(64, value, np.float32)}, folder / "adapter_model.safetensors")
    return folder


@pytest.fixture
def start(tmp_path, monkeypatch):
    monkeypatch.setattr(adapter_folders, "STABLE_AFTER_S", 0)
    for value, name in enumerate(["own", "watched/found", "roots/one", "roots/two", "elsewhere"]):
        save(tmp_path / name, value)
    chat = {"kind": "generator", "source": "org/base", "adapters": {"own": str(tmp_path / "own")}}
    chat |= {"adapter_dir": str(tmp_path / "watched"), "adapter_roots": [str(tmp_path / "roots")]}
    models = {"chat": chat, "embed": {"kind": "embedder", "source": "org/embed"}}
    models["auto"] = {"kind": "router", "source": "org/router", "default": "chat"}
    config = parse_config({"models": models, "aliases": {"prod": {"chat": 1}}})
    return lambda: CatalogStore(ConfiguredModels(config), tmp_path / "state")


def register(store, name, path, replace=False):
    store.apply(RegisterAdapter(name, store.inspect(AdapterEntry("chat", str(path), "route")), replace))
    return store.catalog.adapters[name]


def test_every_change_survives_a_restart(start, tmp_path):
    store = start()
    register(store, "new", tmp_path / "roots/one")
    for change in (
        SetAlias("prod", {"new": 1, "chat": 9}),
        UnregisterAdapter("own"),
        SetLoaded("embed", False),
        SetPower("chat", 40),
        SetRouting("auto", {"routes": {"x": {"model": "new", "params": {"top_k": 1}}}}),
    ):
        store.apply(change)
    catalog = start().catalog
    assert replace(catalog, version="") == replace(store.catalog, version="")
    assert (set(catalog.adapters), catalog.unloaded) == ({"found", "new"}, {"embed"})
    assert catalog.power_percents == {"chat": 40}


def test_format_1_opens(start, tmp_path):
    adapter = {"base": "chat", "source": "org/x", "origin": "route", "revision": "r", "digest": "d"}
    saved = {"format": 1, "adapters": {"x": adapter}, "aliases": {"prod": None}, "loads": {"chat": 2}}
    (tmp_path / "state").mkdir()
    (tmp_path / "state/registry.json").write_text(json.dumps(saved | {"removed": {}, "unloaded": ["embed"]}))
    catalog = start().catalog
    assert (catalog.adapters["x"], catalog.aliases, catalog.loads["chat"]) == (
        AdapterEntry(**adapter, recorded_base=BaseIdentity("org/base")),
        {},
        2,
    )


@pytest.mark.parametrize("content", ['{"format": 3}', '{"format": 1, "adap', ""])
def test_a_state_file_that_cannot_be_read_is_left_alone(start, tmp_path, content):
    (tmp_path / "state").mkdir()
    (tmp_path / "state/registry.json").write_text(content)
    with pytest.raises(LoadError, match=r"registry\.json is damaged, or from a later release"):
        start()
    assert (tmp_path / "state/registry.json").read_text() == content


def test_a_change_that_cannot_be_saved_is_not_made(start, tmp_path):
    store = start()
    (tmp_path / "state").write_text("a file")
    with pytest.raises(ModelUnavailable, match="Nothing was changed"):
        store.apply(UnregisterAdapter("own"))
    store.scan()
    assert "own" in store.catalog.adapters


def test_replacing_must_be_asked_for(start, tmp_path):
    store = start()
    first = register(store, "x", tmp_path / "roots/one")
    assert register(store, "x", tmp_path / "roots/one") == first
    with pytest.raises(InvalidRequest, match="load_inplace"):
        register(store, "x", tmp_path / "roots/two")
    assert register(store, "x", tmp_path / "roots/two", replace=True).digest != first.digest


@pytest.mark.parametrize("path", ["elsewhere", "roots/../elsewhere", "roots/link", "roots2", "missing"])
def test_a_route_reads_only_from_configured_folders(start, tmp_path, path):
    (tmp_path / "roots/link").symlink_to(tmp_path / "elsewhere")
    save(tmp_path / "roots2", 1)
    with pytest.raises(InvalidRequest, match="must be a hub id, or lie in"):
        register(start(), "x", tmp_path / path)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (RegisterAdapter("embed", AdapterEntry("chat", "s", "route"), True), InvalidRequest, "taken"),
        (RegisterAdapter("prod", AdapterEntry("chat", "s", "route"), True), InvalidRequest, "taken"),
        (UnregisterAdapter("chat"), ModelNotFound, "no adapter"),
        (UnregisterAdapter("found"), InvalidRequest, "target of 'prod'"),
        (SetAlias("own", {"chat": 1}), InvalidRequest, "taken"),
        (SetAlias("a", {"prod": 1}), InvalidRequest, "no model or adapter"),
        (SetAlias("a", {"chat": 1, "embed": 1}), InvalidRequest, "one kind"),
        (SetAlias("prod", {"embed": 1}), InvalidRequest, "one kind"),
        (SetAlias("a", None), ModelNotFound, "no alias"),
        (SetPower("embed", 50), ModelNotFound, "none of the generators"),
        (SetRouting("chat", {}), ModelNotFound, "no router"),
        (SetRouting("auto", {"default": "auto"}), InvalidRequest, "cycle"),
        (SetRouting("auto", {"default": "embed"}), InvalidRequest, "cannot generate"),
        (SetRouting("auto", {"routes": {"x": "nobody"}}), InvalidRequest, "no model"),
        (SetRouting("auto", {"min_confidence": 2}), InvalidRequest, "min_confidence"),
        (SetLoaded("own", False), ModelNotFound, "none of"),
    ],
)
def test_a_change_that_makes_no_sense_is_refused(start, change, error, message):
    store = start()
    store.apply(SetAlias("prod", {"found": 1}))
    before = store.catalog
    with pytest.raises(error, match=message):
        store.apply(change)
    assert store.catalog is before


def test_a_half_copied_folder_is_refused_and_then_served_once_whole(start, tmp_path):
    store, weights = start(), save(tmp_path / "watched/late", 7) / "adapter_model.safetensors"
    whole = weights.read_bytes()
    for size in (0, 20, len(whole) - 1):
        weights.write_bytes(whole[:size])
        store.look_up("late")
        assert store.catalog.adapters["late"].files is None
        assert "not yet copied" in store.catalog.adapters["late"].error
    weights.write_bytes(whole)
    store.scan()
    served = store.catalog.adapters["late"].files

    weights.write_bytes(whole[:20])
    store.scan()
    assert store.catalog.adapters["late"].files == served is not None
    shutil.rmtree(weights.parent)
    store.scan()
    assert "late" not in store.catalog.adapters


def test_a_folder_is_not_read_until_it_has_come_to_rest(start, tmp_path, monkeypatch):
    store = start()
    monkeypatch.setattr(adapter_folders, "STABLE_AFTER_S", 3600)
    save(tmp_path / "watched/late", 7)
    store.scan()
    assert "still being written" in store.catalog.adapters["late"].error


def test_an_overwritten_adapter_is_not_read_in_the_middle_of_the_copy(start, tmp_path, monkeypatch):
    store = start()
    before = store.catalog.adapters["own"].files
    monkeypatch.setattr(adapter_folders, "STABLE_AFTER_S", 3600)
    monkeypatch.setattr("time.sleep", lambda _: None)
    (tmp_path / "own/adapter_config.json").write_text('{"lora_alpha": 99}')
    store.look_up("own")
    assert store.catalog.adapters["own"].files == before


def test_no_folder_can_stop_the_others(start, tmp_path):
    (save(tmp_path / "watched/deep", 1) / "adapter_config.json").write_text("[" * 100_000)
    assert [name for name, adapter in start().catalog.adapters.items() if adapter.error] == ["deep"]


def test_saved_routes_that_a_new_config_turns_into_a_cycle_are_set_aside(tmp_path):
    def store(second):
        router = {"kind": "router", "source": "org/router"}
        models = {"one": router | {"default": "chat"}, "two": router | {"default": second}}
        models["chat"] = {"kind": "generator", "source": "org/base"}
        return CatalogStore(ConfiguredModels(parse_config({"models": models})), tmp_path)

    store("chat").apply(SetRouting("one", {"default": "two"}))
    catalog = store("one").catalog
    assert (catalog.routing, "cycle" in catalog.warnings[0]) == ({}, True)
    assert store("chat").catalog.routing["one"].targets == {"two"}


def test_a_folder_never_takes_a_name_over(start, tmp_path):
    for name in ("own", "embed", "prod", "not a name"):
        save(tmp_path / "watched" / name, 9)
    catalog = start().catalog
    assert {name: a.origin for name, a in catalog.adapters.items()} == {
        "own": "config",
        "found": "adapter_dir",
    }
    assert len(catalog.warnings) == 4


WRITER = """
import itertools, pathlib, sys
from app.registry.catalog import AdapterEntry
from app.registry.changes import RegisterAdapter
from app.registry.models import ConfiguredModels
from app.registry.store import CatalogStore
from app.config import parse_config
config = parse_config({"models": {"chat": {"kind": "generator", "source": "org/base"}}})
store = CatalogStore(ConfiguredModels(config), pathlib.Path(sys.argv[1]))
for n in itertools.count(len(store.catalog.adapters)):
    adapter = AdapterEntry("chat", "org/a", "route", system_prompt="x" * 9999)
    store.apply(RegisterAdapter(f"a{n}", adapter, False))
    print(f"a{n}", flush=True)
"""


def test_sigkill_loses_no_acknowledged_registration(start, tmp_path):
    acknowledged = []
    for count in (1, 7, 20):
        command = [sys.executable, "-c", WRITER, tmp_path / "state"]
        with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as writer:
            acknowledged += [next(writer.stdout).strip() for _ in range(count)]
            writer.kill()
            acknowledged += writer.stdout.read().split()
        assert set(acknowledged) <= start().catalog.adapters.keys()


def test_two_registries_lose_none_of_each_others_changes(start):
    old, new = start(), start()
    new.apply(SetAlias("first", {"own": 1}))
    old.apply(SetAlias("second", {"chat": 1}))
    new.scan()
    assert (
        set(old.catalog.aliases)
        == set(new.catalog.aliases)
        == set(start().catalog.aliases)
        >= {"first", "second"}
    )


def test_the_first_change_moves_all_of_a_released_registry_json(start, tmp_path):
    (tmp_path / "state").mkdir()
    released = (ROOT / "tests/compat/86c3b40/registry.json").read_text()
    (tmp_path / "state/registry.json").write_text(released)
    start().apply(SetLoaded("chat", False))
    assert (tmp_path / "state/registry.json").read_text() == released
    (tmp_path / "state/registry.json").unlink()
    with sqlite3.connect(tmp_path / "state/state.db") as connection:
        [saved] = map(json.loads, connection.execute("SELECT state FROM catalog").fetchone())
    saved["unloaded"].remove("chat")
    assert saved["format"] == 2
    assert differences(json.loads(released), saved | {"format": 1}) == []


@pytest.mark.parametrize(
    ("is_later", "cause"), [(True, "format 99, from a later"), (False, "not a database")]
)
def test_a_database_that_cannot_be_read_is_left_alone(start, tmp_path, is_later, cause):
    start().apply(SetLoaded("chat", False))
    path = tmp_path / "state/state.db"
    if is_later:
        sqlite3.connect(path, isolation_level=None).execute("PRAGMA user_version = 99")
    else:
        path.write_text("damaged " * 999)
    content = path.read_bytes()
    with pytest.raises(LoadError, match=cause):
        start()
    assert path.read_bytes() == content
