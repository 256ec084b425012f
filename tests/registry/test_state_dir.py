"""Which folder a server's state is in, who else can use it, and whether it lasts."""

import os
from contextlib import closing
from pathlib import Path
from unittest.mock import Mock

import pytest

from app.cli.config_file import check_document
from app.cli.state_dirs import origin_of, settle_folders
from app.config import parse_config
from app.deployments.state_dir import RegistryFolder, serve_run_origin
from app.errors import LoadError
from app.registry.state_dir import SERVER_ID, StateDirLock, data_folder
from tests.servers import serve_file

MODELS = {"chat": {"kind": "generator", "source": "org/model"}}


def settled(config=None, model=None, home=Path("/home/user"), models=MODELS, **args):
    file = check_document(serve_file(models, **args), "The file")
    settle_folders(file, origin_of(config and Path(config), model, home), home)
    return parse_config(file.serve.applications[0].args)


def test_each_config_file_and_each_model_has_one_default_folder(tmp_path, monkeypatch):
    for name in ("one/a.yaml", "one/b.yaml", "two/a.yaml", "two/serve_config.yaml"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    monkeypatch.chdir(tmp_path / "one")
    servers = [settled(), *map(settled, ("a.yaml", "b.yaml", "../two/a.yaml", "../two/serve_config.yaml"))]
    servers += [settled(model=model) for model in ("org/model", "other/model", "./model")]
    folders = [config.state_dir for config in servers]
    assert len(set(folders)) == len(folders)
    assert {Path(folder).parents[1] for folder in folders} == {data_folder()}

    monkeypatch.chdir(tmp_path / "two")
    again = [settled("../one/a.yaml", grpc_port=1), settled(), settled(model="../one/model/")]
    assert [config.state_dir for config in again] == [folders[1], folders[4], folders[7]]


def test_folders_under_the_home_are_in_the_real_one():
    models = {"chat": MODELS["chat"] | {"disk_cache": {"path": "~/kv"}}}
    config = settled(models=models, state_dir="~/state")
    assert (config.state_dir, config.models["chat"].disk_cache.path) == ("/home/user/state", "/home/user/kv")


@pytest.mark.parametrize(
    ("command", "origin"),
    [
        ("python bin/serve run --address=local a.yaml", "/project/a.yaml"),
        ("python bin/serve run --runtime-env env.yaml ../a.yml", "/a.yml"),
        ("python bin/serve run --runtime-env=env.yaml /a.yaml", "/a.yaml"),
        ("python bin/serve run app.main:build", "cluster"),
        ("python bin/ray start --head --autoscaling-config a.yaml", "cluster"),
    ],
)
def test_serve_runs_file_is_read_from_its_command_line(monkeypatch, command, origin):
    parent = Mock(cmdline=command.split, cwd=lambda: "/project")
    monkeypatch.setattr("psutil.Process.parents", lambda self: [parent])
    assert serve_run_origin() == origin


def test_a_folder_is_one_servers_until_all_its_processes_have_let_go(tmp_path):
    for holder in [StateDirLock(tmp_path, "the first"), StateDirLock(tmp_path, "the first")]:
        with pytest.raises(LoadError, match=r"Another server \(the first\) is using"):
            StateDirLock(tmp_path, "second")
        holder.close()
    with closing(StateDirLock(tmp_path, "second")), pytest.raises(LoadError, match=r"\(second\)"):
        StateDirLock(tmp_path, "the first")


@pytest.mark.parametrize(("others", "mode"), [([], 0o700), (["notes"], 0o755)])
def test_what_the_server_stores_becomes_private_and_nothing_else(tmp_path, others, mode):
    for name in ("", "versions", *others):
        (tmp_path / name).mkdir(exist_ok=True)
        (tmp_path / name).chmod(0o755)
    (tmp_path / "state.db").touch(0o644)
    StateDirLock(tmp_path, "server").close()
    modes = {path.name: path.stat().st_mode & 0o777 for path in tmp_path.iterdir()}
    ours = dict.fromkeys(("files", "uploads", "versions"), 0o700) | {"state.db": 0o600, "server.lock": 0o600}
    assert (modes, tmp_path.stat().st_mode & 0o777) == (ours | dict.fromkeys(others, 0o755), mode)


@pytest.mark.parametrize(
    ("state_dir", "nodes", "in_container", "reason"),
    [
        (None, 1, False, None),
        (None, 2, False, "only one of the cluster's nodes"),
        ("state", 2, False, None),
        ("runtime_resources/working_dir_files/state", 1, False, "which Ray deletes"),
        (None, 1, True, "ends with this container"),
        ("volume/state", 1, True, None),
    ],
)
def test_a_folder_that_will_not_last_is_known(tmp_path, monkeypatch, state_dir, nodes, in_container, reason):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv(SERVER_ID, "server")
    monkeypatch.setenv("ROUNDHOUSE_IN_CONTAINER", "1" if in_container else "")
    monkeypatch.setattr("ray.nodes", lambda: [{}] * nodes)
    monkeypatch.setattr(os.path, "ismount", lambda path: path.name in ("", "volume"))
    folder = RegistryFolder(parse_config({"models": MODELS, "state_dir": state_dir}), "cluster", "app")
    assert reason in folder.why_not_lasting() if reason else folder.why_not_lasting() is None
