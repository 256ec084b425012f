"""`roundhouse apply` against the real routes and catalog, over scripted models."""

import subprocess
import sys
from types import SimpleNamespace

import pytest
import yaml

from app.cli.applying.steps import run_steps
from app.cli.connection import Connection
from app.cli.entrypoint import main
from app.config import parse_config
from tests.console.conftest import Site
from tests.http.conftest import ScriptedBackend, make_gateway
from tests.registry.live_models import LiveRegistry
from tests.registry.test_store import save
from tests.servers import serve_file


@pytest.fixture(scope="module")
def site():
    site = Site(make_gateway(ScriptedBackend()), None, "", "admin")
    yield site
    site.stop()


@pytest.fixture
def server(site, tmp_path, monkeypatch, capsys):
    """Serves `chat` with the adapter `sql`, and `embed`. Its `apply` runs the command in this process."""

    def model(kind, folder="one", **keys):
        (tmp_path / folder).mkdir(exist_ok=True)
        return {"kind": kind, "source": str(tmp_path / folder)} | keys

    def apply(document, *flags):
        (path := tmp_path / "config.yaml").write_text(yaml.safe_dump(document, sort_keys=False))
        monkeypatch.setattr("sys.argv", ["roundhouse", "apply", str(path), "--url", site.url, *flags])
        error = None
        try:
            main()
        except SystemExit as stop:
            error = stop.code
        lines = capsys.readouterr().out.splitlines()
        done = [line.removesuffix(" ... done") for line in lines if line.endswith(" ... done")]
        return SimpleNamespace(error=error, lines=lines, done=done)

    monkeypatch.setenv("ROUNDHOUSE_ADMIN_KEY", "admin")
    adapter = str(save(tmp_path / "sql", 0))
    models = {"chat": model("generator", adapters={"sql": adapter}), "embed": model("embedder")}
    args = {"models": models, "model_roots": [str(tmp_path)], "state_dir": str(tmp_path / "state")}
    registry = LiveRegistry(parse_config(args), tmp_path / "state")
    site.app.state.gateway = registry.gateway
    call = Connection(site.url).request
    return SimpleNamespace(
        models=models,
        model=model,
        apply=apply,
        call=call,
        registry=registry,
        url=site.url,
        config=lambda: call("GET", "/v1/config"),
    )


def test_only_what_differs_is_changed_and_a_dry_run_changes_nothing(server):
    models = {"chat": server.models["chat"], "rank": server.model("reranker")}
    file = serve_file(models, [{"name": "chat", "num_replicas": 2}], aliases={"main": {"sql": 1}})
    before = server.config()

    preview = server.apply(file, "--dry-run")
    assert (preview.error, server.config()) == (None, before)
    assert preview.lines[:2] == ["~ update model chat", "    deployment.num_replicas: 2"]
    assert "- remove model embed" in preview.lines

    result = server.apply(file)
    assert result.done == ["update model chat", "add model rank", "add alias main", "remove model embed"]
    assert (list(server.config()["models"]), server.config()["aliases"]) == ([*models], {"main": {"sql": 1}})
    assert server.apply(file).lines == [f"There is no model or alias to change on {server.url}."]

    assert server.apply(serve_file(server.models), "--prune").error is None
    assert server.config() == before


def test_nothing_is_changed_if_the_server_refuses_any_model(server):
    models = {"rank": server.model("reranker"), "far": {"kind": "embedder", "source": "~nobody-here/model"}}
    before = server.config()
    result = server.apply(serve_file(models))
    assert result.error.startswith("Nothing was changed, because the server refuses:\n  far: ")
    assert server.config() == before


def test_a_failed_step_stops_before_the_removals_and_says_what_is_left(server):
    server.registry.load_errors["chat"] = "It is \x1b[31mdamaged."
    result = server.apply(
        serve_file({"rank": server.model("reranker"), "chat": server.model("generator", "two")})
    )
    assert result.error == "Could not reload model chat: It is \\x1b[31mdamaged."
    assert result.lines[-2:] == [
        "Applied: add model rank.",
        "Not applied: reload model chat, remove model embed.",
    ]
    assert list(server.config()["models"]) == ["chat", "embed", "rank"]


def test_a_router_waits_for_its_alias_and_is_removed_before_it(server):
    router = server.model("router", routes={"other": "main"}, default="main")
    models = {"auto": router} | server.models | {"new": server.model("generator")}
    result = server.apply(serve_file(models, aliases={"main": {"new": 1}}))
    assert result.done == ["add model new", "add alias main", "add model auto"]
    assert '    default.model: "main"' in result.lines

    result = server.apply(serve_file(server.models), "--prune")
    assert result.done == ["remove model auto", "remove alias main", "remove model new"]


def test_an_alias_can_take_the_name_of_a_model(server):
    models = {"chat": server.models["chat"], "embed-2": server.models["embed"]}
    result = server.apply(serve_file(models, aliases={"embed": {"embed-2": 1}}))
    assert result.done == ["add model embed-2", "remove model embed", "add alias embed"]


def test_an_adapter_that_an_alias_uses_can_be_renamed(server):
    server.apply(serve_file(server.models, aliases={"main": {"sql": 1}}))
    chat = server.models["chat"] | {"adapters": {"sql-2": server.models["chat"]["adapters"]["sql"]}}
    result = server.apply(serve_file(server.models | {"chat": chat}, aliases={"main": {"sql-2": 1}}))
    assert result.done == ["update model chat", "update alias main", "update model chat"]
    assert list(server.config()["models"]["chat"]["config"]["adapters"]) == ["sql-2"]


def test_a_canary_is_removed_only_with_prune(server):
    server.call("PUT", "/v1/aliases/canary", json={"targets": {"chat": 9, "sql": 1}})
    assert "unless you add --prune: canary" in server.apply(serve_file(server.models)).lines[0]

    file, before = serve_file({"embed": server.models["embed"]}), server.config()
    assert "The alias 'canary' is not in the file, and sends to 'chat'" in server.apply(file).error
    assert server.config() == before

    result = server.apply(file, "--prune")
    assert result.lines[:3] == ["- remove alias canary", "- remove model chat", "    with its adapters sql"]
    assert result.done == ["remove alias canary", "remove model chat"]


def test_a_change_by_someone_else_is_not_overwritten(server, monkeypatch):
    def change_first(connection, steps):
        server.call("PUT", "/v1/models/embed", json=server.models["embed"] | {"queue": False})
        run_steps(connection, steps)

    monkeypatch.setattr("app.cli.applying.steps.run_steps", change_first)
    assert "has changed" in server.apply(serve_file({"chat": server.models["chat"]})).error
    assert "embed" in server.config()["models"]


def test_only_settings_that_the_file_gives_can_need_a_restart(server):
    settings = {"max_request_mib": 8, "response_store": True, "state_dir": "./state"}
    result = server.apply(serve_file(server.models, [{"name": "ingress", "num_replicas": 2}], **settings))
    assert (result.error, result.lines[:-1]) == (
        None,
        [
            "Needs a restart: args.max_request_mib: 64.0 -> 8.0",
            "Not compared: the deployment 'ingress'. A change to it needs a restart.",
        ],
    )


def test_of_several_applications_only_the_one_at_the_url_is_applied(server):
    [ours], [other] = (
        serve_file(each)["applications"] for each in (server.models, {"x": server.models["embed"]})
    )
    other |= {"name": "other", "route_prefix": "/other"}
    result = server.apply({"applications": [other, ours]})
    assert (result.error, result.done) == (None, [])
    assert "Not compared: the application 'other'" in result.lines[0]

    file = {"applications": [other, ours | {"route_prefix": "/ours"}]}
    assert "'other' at /other, 'roundhouse' at /ours" in server.apply(file).error
    assert server.apply(file, "--application", "roundhouse").error is None


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"deployments": [{"name": "chats"}]}, "no deployment 'chats' (did you mean 'chat'?)"),
        ({"deployments": [{"name": "chat"}] * 2}, "'chat' is listed twice"),
        ({"deployments": "chat"}, "applications.0.deployments: "),
        ({"deployment": []}, "unknown key 'deployment' (did you mean 'deployments'?)"),
        ({"args": {"models": {}}}, "args.models: "),
        ({"import_path": "other:app"}, "none has `import_path: app.main:build`"),
    ],
)
def test_a_mistake_in_the_file_is_named(server, keys, cause):
    [application] = serve_file(server.models)["applications"]
    assert cause in server.apply({"applications": [application | keys]}).error


def test_it_does_not_import_ray():
    code = "import sys, app.cli.applying.plan; sys.exit(bool({'ray', 'torch'} & sys.modules.keys()))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
