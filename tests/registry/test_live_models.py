"""The rules for live changes to models: what is allowed, what it depends on, and which edit wins."""

import json

import pytest

from app import sources
from app.config import parse_config
from app.config.spec import ModelSpec
from app.controller.planning import plan_model
from app.deployments.room import Nodes
from app.encoders.models.files import module_folders
from app.errors import Conflict, DependencyConflict, Forbidden, InvalidRequest, LoadError, ModelNotFound
from app.registry.changes import SetAlias, SetModel, SetPower, SetRouting
from app.registry.etags import model_etag
from app.registry.models import ConfiguredModels
from app.registry.store import CatalogStore
from tests.registry.test_store import save

REMOTE = {"kind": "remote", "base_url": "https://api.example/v1", "model": "big", "api_key_env": "KEY"}
CUSTOM = {"kind": "embedder", "source": "./models/own", "factory": "ours:build"}
CHAT = {"kind": "generator", "source": "./models/base", "adapters": {"sql": "./models/sql"}}
ROUTER = {"kind": "router", "source": "./models/router", "routes": {"data": "sql"}, "default": "chat"}
TRUSTING = {"kind": "reranker", "source": "./models/rank", "trust_remote_code": True}
ENVIRONMENT = {"ray_actor_options": {"runtime_env": {"env_vars": {"A": "b"}}}}


@pytest.fixture
def start(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models").mkdir()
    save(tmp_path / "models/sql", 0)
    (tmp_path / "models/link").symlink_to("/etc")

    def start(**changes):
        models = {"chat": CHAT, "auto": ROUTER, "far": REMOTE, "own": CUSTOM, "rank": TRUSTING} | changes
        config = parse_config({"models": models, "model_roots": ["./models"]})
        return CatalogStore(ConfiguredModels(config).with_options({"own": ENVIRONMENT}), tmp_path / "state")

    return start


def put(store, name, body, etag=None):
    plan = plan_model(store, name, json.loads(json.dumps(body)), lambda spec: None, etag)
    store.apply(plan.change)
    return plan


@pytest.mark.parametrize(
    "body",
    [
        CUSTOM | {"factory": "os:system"},
        CUSTOM | {"factory_args": {"command": "id"}},
        CUSTOM | {"checkpoint": "/etc/passwd"},
        TRUSTING | {"source": "stranger/model"},
        TRUSTING | {"revision": "other"},
        REMOTE | {"api_key_env": "ROUNDHOUSE_ADMIN_KEY"},
        REMOTE | {"base_url": "https://elsewhere.example/v1"},
        ROUTER | {"examples": "secrets.csv"},
        *(
            CHAT | {"source": path}
            for path in ("/etc", "~", "./models/../..", "./models/link", "x.gguf", "/\0")
        ),
        CHAT | {"adapters": {"x": "/etc"}},
        CHAT | {"adapter_dir": "/"},
        CHAT | {"adapter_roots": ["/"]},
        CHAT | {"steering": {"x": "secret/key"}},
        CHAT | {"speculation": {"draft_model": "/etc"}},
        CHAT | {"speculation": {"mtp": "elsewhere/mtp.safetensors"}},
        CHAT | {"disk_cache": {"path": "./models"}},
        CHAT | {"deployment": {"ray_actor_options": {"runtime_env": {"py_modules": ["x"]}}}},
        CHAT | {"deployment": {"autoscaling_config": {"policy": {"policy_function": "os:system"}}}},
        CHAT | {"deployment": {"request_router_config": {"request_router_class": "os:system"}}},
        CHAT | {"deployment": {"logging_config": {"logs_dir": "/etc"}}},
    ],
)
def test_a_change_can_run_no_code_and_reach_no_path_or_secret_beyond_the_configs(start, body):
    with pytest.raises(Forbidden):
        put(start(), "new", body)


@pytest.mark.parametrize(
    "body", [REMOTE | {"model": "small"}, CUSTOM | {"deployment": ENVIRONMENT}, TRUSTING | {"max_length": 9}]
)
def test_what_the_config_trusts_can_be_used_again(start, body):
    assert put(start(), "new", body).action == "added"


@pytest.mark.parametrize(
    ("name", "body", "error", "cause"),
    [
        ("new", {"kind": "embedder", "sorce": "x"}, InvalidRequest, "did you mean 'source'"),
        ("new", {"source": "x"}, InvalidRequest, "'kind' must be one of"),
        ("new", REMOTE | {"timeout_s": "9"}, InvalidRequest, "^timeout_s: "),
        ("new", REMOTE | {"deployment": {"num_replica": 2}}, InvalidRequest, "'num_replicas'"),
        ("new", REMOTE | {"deployment": []}, InvalidRequest, "must be an object"),
        (
            "new",
            {"kind": "embedder", "source": "org/x", "revision": "/etc/passwd"},
            InvalidRequest,
            "cannot be",
        ),
        (
            "new",
            {"kind": "embedder", "source": "org/x", "revision": "../../token"},
            InvalidRequest,
            "cannot be",
        ),
        ("ingress", REMOTE, InvalidRequest, "reserved"),
        ("chat", CHAT | {"adapters": {"sql": "./models/none"}}, InvalidRequest, "adapters.sql: "),
        (
            "chat",
            CHAT | {"adapters": {"sql": {"source": "./models/sql", "steering": {"x": 1}}}},
            InvalidRequest,
            "steers",
        ),
        ("sql", REMOTE, DependencyConflict, "'sql' is taken"),
        ("new", CHAT, DependencyConflict, "'sql' is taken"),
        ("chat", CHAT | {"adapters": {}}, DependencyConflict, "'auto' would send requests to 'sql'"),
        ("auto", ROUTER | {"default": "gone"}, DependencyConflict, "'gone', which is no model"),
        ("auto", ROUTER | {"default": "own"}, DependencyConflict, "cannot generate"),
        ("auto", ROUTER | {"default": "auto"}, DependencyConflict, "cycle"),
    ],
)
def test_a_bad_change_names_its_cause_and_changes_nothing(start, name, body, error, cause):
    before = (store := start()).catalog
    with pytest.raises(error, match=cause):
        put(store, name, body)
    assert store.catalog is before


def test_only_what_a_replica_uses_needs_a_new_deployment(start):
    store = start()
    for body, action in [
        (CHAT, "unchanged"),
        (CHAT | {"dtype": "auto", "adapter_cache_gb": 2}, "unchanged"),
        (CHAT | {"max_queue_wait_s": 1, "deployment": {"num_replicas": 2}}, "updated"),
        (CHAT | {"adapters": {"sql": "./models/sql", "second": "./models/sql"}}, "updated"),
        (CHAT | {"dtype": "float16"}, "replaced"),
        (CHAT | {"dtype": "float16", "deployment": {"ray_actor_options": {"num_gpus": 1}}}, "replaced"),
    ]:
        assert put(store, "chat", body).action == action, body
    assert put(store, "chat", CHAT).differences == {"dtype": ("float16", None)}  # it keeps its GPU


def test_the_later_edit_wins_across_restarts(start):
    put(store := start(), "chat", CHAT | {"dtype": "float16"})
    put(store, "new", REMOTE)
    store.apply(SetModel("rank", None))
    catalog = start().catalog
    assert (catalog.live_models, catalog.specs) == ({"chat", "new", "rank"}, store.catalog.specs)
    assert list(catalog.removed_models) == ["rank"]

    edited = {"chat": CHAT | {"dtype": "bfloat16", "adapters": CHAT["adapters"] | {"new": "./models/sql"}}}
    catalog = start(**edited).catalog
    assert (catalog.specs["chat"].config.dtype, catalog.live_models) == ("bfloat16", {"rank"})
    assert [each.split("'")[1] for each in catalog.warnings] == ["chat", "new"]
    assert start().catalog.specs["chat"].config.dtype == "auto"  # undoing that edit brings nothing back


def test_a_change_loses_the_trust_that_the_config_withdraws(start):
    put(start(), "copy", REMOTE)
    catalog = start(far=REMOTE | {"api_key_env": None}).catalog
    assert ("copy" in catalog.specs, "no longer allows it" in catalog.warnings[0]) == (False, True)


def test_an_environment_is_kept_but_never_shown(start):
    shown = (store := start()).catalog.specs["own"].public_body
    assert put(store, "own", shown | {"max_length": 8}).change.spec.options == ENVIRONMENT
    differences = put(store, "own", CUSTOM | {"deployment": {}}).differences
    assert "env_vars" not in str([shown, differences])


def test_a_change_that_the_config_catches_up_with_is_dropped_quietly(start):
    put(start(), "chat", body := CHAT | {"dtype": "float16"})
    catalog = start(chat=body).catalog
    assert (catalog.live_models, catalog.warnings) == (set(), ())


def test_routes_and_power_that_were_set_apart_last_until_the_model_changes_them(start):
    store = start()
    store.apply(SetRouting("auto", {"default": "far"}))
    store.apply(SetPower("chat", 10))
    put(store, "auto", ROUTER | {"buckets": [8]})
    put(store, "chat", CHAT | {"threads": 1})
    assert (store.catalog.routing["auto"].default.model, store.catalog.power_percents["chat"]) == ("far", 10)
    put(store, "auto", ROUTER | {"default": "sql"})
    put(store, "chat", CHAT | {"power_percent": 50})
    assert (store.catalog.routing, store.catalog.power_percents["chat"]) == ({}, 50)


def test_a_model_that_is_needed_or_has_changed_is_not_removed(start):
    store = start()
    store.apply(SetAlias("prod", {"far": 1}))
    etag = model_etag(store.catalog, "own")
    put(store, "own", CUSTOM | {"max_length": 8}, etag)
    for change, error in [
        (SetModel("far", None), DependencyConflict),
        (SetModel("chat", None), DependencyConflict),
        (SetModel("sql", None), ModelNotFound),
        (SetModel("own", None, etag=etag), Conflict),
    ]:
        with pytest.raises(error):
            store.apply(change)
    assert len(store.catalog.specs) == 5


def spec(replicas=1, **actor):
    return ModelSpec.parse(CHAT | {"deployment": {"num_replicas": replicas, "ray_actor_options": actor}})


@pytest.mark.parametrize(
    ("total", "free", "new", "beside", "fits_instead"),
    [
        ([{"CPU": 2}], [{"CPU": 0.5}], spec(num_cpus=1), 1, True),  # one machine shares its CPUs
        ([{"CPU": 2, "GPU": 1}], [{"CPU": 1}], spec(num_gpus=1), 0, True),
        ([{"CPU": 8}] * 2, [{"CPU": 2}] * 2, spec(2, num_cpus=4), 0, True),
        ([{"CPU": 8}] * 2, [{"CPU": 4}, {}], spec(2, num_cpus=4), 1, True),
        ([{"CPU": 8}] * 2, [{"CPU": 8}] * 2, spec(num_cpus=9), 0, False),  # a larger node may come
    ],
)
def test_room_for_a_new_version(total, free, new, beside, fits_instead):
    room = Nodes(total, free).room_for(new, new, new.options["num_replicas"])
    assert (room.beside, room.fits_instead) == (beside, fits_instead)


def test_one_machine_refuses_what_it_cannot_place():
    with pytest.raises(DependencyConflict, match=r"2 CPU \(1.5 free\)"):
        Nodes([{"CPU": 2}], [{"CPU": 0.5}]).room_for(spec(2, num_cpus=1), spec(1, num_cpus=1), 1)
    with pytest.raises(DependencyConflict, match=r"1 GPU \(0 free\)"):
        Nodes([{"CPU": 2, "GPU": 1}], [{"CPU": 2}]).room_for(spec(num_gpus=1), None, 0)
    with pytest.raises(InvalidRequest, match=r"3 CPU \(2 free\)"):
        Nodes([{"CPU": 2}], [{"CPU": 2}]).room_for(spec(3, num_cpus=1), None, 0)


def test_a_hub_model_reaches_no_file_outside_its_folder(tmp_path):
    with pytest.raises(LoadError, match="cannot be a revision or a file"):
        sources.fetch_file("org/x:../../../secret.gguf")
    for path in ("/etc", "a/../.."):
        (tmp_path / "modules.json").write_text(json.dumps([{"path": path}]))
        with pytest.raises(LoadError, match="outside its folder"):
            module_folders(tmp_path)
