"""What is downloaded from the hub and how it refuses, against a stand-in."""

import hashlib
import json
import socket

import pytest
import yaml
from huggingface_hub import constants

from app import sources
from app.errors import LoadError
from app.models.preflight import check_before_download
from tests.cli.running import refusal, roundhouse, stand_in
from tests.servers import free_port, serve_file

COMMIT = "1" * 40
FILES = {
    "org/pickled": {"config.json": b"{}", "pytorch_model.bin": b"weights", "training_args.bin": b"other"},
    "org/both": {
        "config.json": b'{"model_type": "lfm2", "num_hidden_layers": 1, "layer_types": ["conv"]}',
        "pytorch_model.bin": b"old",
        "model.safetensors": b"new",
    },
    "org/mirrored": {"config.json": b"{}", "model.safetensors": b"weights", "training_args.bin": b"other"},
    "org/t5": {"config.json": b'{"is_encoder_decoder": true}', "model.safetensors": b"t5"},
    "org/jamba": {"config.json": b'{"model_type": "jamba"}', "model.safetensors": b"jamba"},
    "org/v4": {
        "config.json": b'{"model_type": "deepseek_v4", "scoring_func": "softmax"}',
        "model.safetensors": b"v4",
    },
}


def serve_files(path, repo):
    files = {name: (data, hashlib.sha1(data).hexdigest()) for name, data in FILES[repo].items()}
    if repo == "org/mirrored" and path.startswith("/api/models/"):  # it describes only the newest commit
        description = {"id": repo, "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}
        return (
            (404, {}, b"")
            if COMMIT in path or "2" * 40 in path
            else (200, {}, json.dumps(description).encode())
        )
    if "/tree/" in path:
        tree = [
            {"type": "file", "path": name, "size": len(data), "oid": oid}
            for name, (data, oid) in files.items()
        ]
        return 200, {}, json.dumps(tree).encode()
    if path.startswith("/api/models/"):
        return 200, {}, json.dumps({"id": repo, "sha": COMMIT}).encode()
    data, oid = files[path.rpartition("/")[2]]
    return 200, {"X-Repo-Commit": COMMIT, "ETag": oid}, data


def refuse(path, _):
    """As on the real hub, anyone may look a gated model up and list its files."""
    if repo := next((repo for repo in FILES if f"/{repo}" in path), None):
        return serve_files(path, repo)
    if "/org/down" in path:
        return 503, {}, b""
    if "/org/missing" in path:
        return 401, {"X-Error-Code": "RepoNotFound"}, b""
    if "/revision/old" in path:
        return 404, {"X-Error-Code": "RevisionNotFound"}, b""
    if "/tree/" in path:
        return (
            200,
            {},
            json.dumps([{"type": "file", "path": "config.json", "size": 2, "oid": COMMIT}]).encode(),
        )
    if path.startswith("/api/models/"):
        return 200, {}, json.dumps({"id": "org/model", "sha": COMMIT}).encode()
    if "/org/gated" in path:
        return 401, {"X-Error-Code": "GatedRepo"}, b""
    return 404, {"X-Error-Code": "EntryNotFound"}, b""


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with stand_in(refuse) as url:
        variables = {"HF_ENDPOINT": url, "HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "0"}
        monkeypatch.setattr(constants, "ENDPOINT", url)
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", variables["HF_HUB_CACHE"])
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        yield variables | {"HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"}


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("org/gated", "'org/gated' is gated. Accept its terms at {}/org/gated, then run `hf auth login`"),
        ("org/model:gone.gguf", "'org/model' has no file 'gone.gguf'."),
    ],
)
def test_serve_says_why_a_download_is_refused(hub, source, message):
    line = refusal(roundhouse("serve", "--model", source, "--name", "chat", "--port", free_port(), **hub))
    assert line.startswith(f"'chat' failed to load: {message.format(hub['HF_ENDPOINT'])}")


def test_pull_names_a_missing_model(hub, tmp_path):
    models = {"embed": {"kind": "embedder", "source": "org/missing"}}
    (tmp_path / "serve_config.yaml").write_text(yaml.safe_dump(serve_file(models)))
    assert "nor a model on the hub. Check its spelling" in refusal(roundhouse("pull", cwd=tmp_path, **hub))


@pytest.mark.parametrize(
    ("source", "revision", "message"),
    [
        ("org/model", "old", "has no revision 'old'"),
        ("org/down", None, "answered 503 for 'org/down'. Try again later"),
        ("no such/hub id", None, "nor a hub id"),
    ],
)
def test_a_look_up_that_fails_says_why(hub, source, revision, message):
    with pytest.raises(LoadError, match=message):
        sources.resolve_revision(source, revision)


def test_no_network_a_silent_hub_and_offline_mode_each_end_the_wait(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        for port, cause in {free_port(): "Connection refused", silent.getsockname()[1]: "timed out"}.items():
            monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{port}")
            with pytest.raises(LoadError, match=rf"^Cannot download .*\({cause}\)\. Check the network"):
                sources.resolve_revision("org/model", None)

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(LoadError, match="not downloaded, and HF_HUB_OFFLINE is set"):
        sources.resolve_revision("org/model", None)


@pytest.mark.parametrize(
    ("repo", "reply"),
    [
        ("org/both", (429, {}, b"")),
        ("org/both", (401, {"X-Error-Code": "RepoNotFound"}, b"")),
        ("org/both", (403, {"X-Error-Code": "GatedRepo"}, b"")),
        ("org/both", (200, {}, b"<html>Log in to the network</html>")),
        ("org/mirrored", (401, {}, b"")),
    ],
    ids=str,
)
def test_a_hub_that_refuses_leaves_the_cached_commit(hub, monkeypatch, caplog, repo, reply):
    folder = sources.fetch(repo, sources.resolve_revision(repo, None))
    with stand_in(lambda *_: reply) as url:
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/{revision}/{filename}"
        )
        assert sources.resolve_revision(repo, None) == COMMIT
        assert f"Using the cached commit {COMMIT}" in caplog.text
        assert sources.fetch(repo, COMMIT) == folder
        with pytest.raises(LoadError):
            sources.resolve_revision(repo, "another-branch")


def test_pickled_weights_are_downloaded_only_if_there_are_no_others(hub):
    def downloaded(repo):
        return {path.name for path in sources.fetch(repo, COMMIT).iterdir()}

    assert downloaded("org/pickled") == {"config.json", "pytorch_model.bin"}
    assert downloaded("org/both") == {"config.json", "model.safetensors"}


@pytest.mark.parametrize(
    ("repo", "cause"), [("org/t5", "encoder-decoder"), ("org/jamba", "'jamba'"), ("org/v4", "'deepseek_v4'")]
)
def test_a_model_is_refused_by_its_config_before_its_weights_are_downloaded(hub, tmp_path, repo, cause):
    for _ in range(2):  # the second time, its config is in the cache
        with pytest.raises(LoadError, match=cause):
            check_before_download(repo, COMMIT)
    assert not list(tmp_path.glob("hub/**/model.safetensors"))

    check_before_download("org/both", COMMIT)
    assert not sources.is_downloaded("org/both", COMMIT)


@pytest.mark.parametrize("revision", [None, COMMIT])
def test_a_mirror_that_lists_no_trees_serves_its_newest_commit_and_no_other(hub, revision):
    assert sources.fetch_config("org/mirrored", revision)  # which leaves a snapshot without weights
    folder = sources.fetch("org/mirrored", revision)
    assert sorted(path.name for path in folder.iterdir()) == ["config.json", "model.safetensors"]
    with pytest.raises(LoadError, match="answered 404"):
        sources.fetch("org/mirrored", "2" * 40)
