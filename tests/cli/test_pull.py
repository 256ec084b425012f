"""`roundhouse pull` from a stand-in for the hub. test_packaging.py serves offline after it."""

import hashlib
import json
import re
from functools import partial

import pytest
import yaml

from tests.checkpoints import save_adapter, save_weights
from tests.cli.running import refusal, roundhouse, stand_in
from tests.gguf_files import VOCABULARY, save_gguf
from tests.servers import serve_file

COMMIT = "1" * 40


def hub_of(folder, path, _):
    """Each subfolder is a repository of `org`."""
    if not (named := re.search(r"/org/(\w+)", path)):
        return 404, {}, b""
    repo = folder / named[1]
    if "/tree/" in path:
        files = [
            {"type": "file", "path": f.name, "size": f.stat().st_size, "oid": ""} for f in repo.iterdir()
        ]
        return 200, {}, json.dumps(files).encode()
    if path.startswith("/api/"):
        return 200, {}, json.dumps({"id": repo.name, "sha": COMMIT}).encode()
    content = (repo / path.rpartition("/")[2]).read_bytes()
    return 200, {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(content).hexdigest()}, content


@pytest.mark.slow
def test_a_gguf_file_a_draft_and_an_adapter_are_all_there_offline_and_a_misfit_is_named(tmp_path):
    hub, shape = tmp_path / "hub", {"vocab_size": len(VOCABULARY), "pad_token_id": 0}
    for repo, seed in {"base": 0, "draft": 1}.items():
        (hub / repo).mkdir(parents=True)
        save_gguf(hub / repo / "m.gguf", save_weights(tmp_path / repo, seed=seed, **shape), "llama")
    save_adapter(hub / "adapter", tmp_path / "base")
    save_adapter(tmp_path / "misfit", save_weights(tmp_path / "other", intermediate_size=50, **shape))
    chat = {
        "kind": "generator",
        "source": "org/base:m.gguf",
        "adapters": {"a": "org/adapter"},
        "speculation": {"draft_model": "org/draft:m.gguf"},
        "runtime": "torch",  # nothing to compile
    }
    remote = {"kind": "remote", "base_url": "http://127.0.0.1:1/v1", "model": "far"}
    config = tmp_path / "serve_config.yaml"
    caches = {"HF_HOME": str(tmp_path / "home"), "HF_HUB_CACHE": str(tmp_path / "downloads")}
    pull = partial(roundhouse, "pull", cwd=tmp_path, ROUNDHOUSE_CACHE=str(tmp_path / "cache"), **caches)

    config.write_text(yaml.safe_dump(serve_file({"chat": chat, "far": remote})))
    with stand_in(partial(hub_of, hub)) as url:
        online = pull(HF_ENDPOINT=url, HF_HUB_OFFLINE="0")
    assert (online.returncode, online.stdout.count("Downloading")) == (0, 3), online.stderr
    assert len(list((tmp_path / "cache/gguf").iterdir())) == 2

    chat["adapters"]["misfit"] = "./misfit"
    config.write_text(yaml.safe_dump(serve_file({"chat": chat})))
    offline = pull(HF_ENDPOINT=url, HF_HUB_OFFLINE="1")
    assert refusal(offline).startswith("'chat' failed to load: its adapter 'misfit' is refused.")
    assert "Downloading" not in offline.stdout
