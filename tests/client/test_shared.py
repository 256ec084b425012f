from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import yaml

from app.client import get_client, shared
from app.errors import ConfigError
from tests.servers import serve_file


@pytest.fixture(autouse=True)
def fresh_process(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("ROUNDHOUSE_ADAPTER", raising=False)
    monkeypatch.setattr(shared, "_shared", made := {})
    yield
    for client, _ in made.values():
        client.close()


def answering(client):
    return client.chat.completions.create(messages=[{"role": "user", "content": "Hi"}], max_tokens=1).model


def test_all_threads_get_one_client_until_it_is_closed(folder):
    with ThreadPoolExecutor(8) as threads:
        [client] = set(threads.map(lambda _: get_client(folder / "base"), range(32)))
    assert get_client() is client
    with pytest.raises(ConfigError, match="other arguments"):
        get_client(folder / "other")
    client.close()
    assert get_client(folder / "other") is not client


def test_arguments_that_were_changed_since_are_other_arguments(folder):
    get_client(folder / "base", adapters := {"policy": folder / "a"})
    adapters["policy"] = folder / "b"
    with pytest.raises(ConfigError, match="other arguments"):
        get_client(folder / "base", adapters)


def test_it_is_the_generator_of_the_folders_config_with_the_adapter_of_the_environment(folder, monkeypatch):
    adapters = {"a": str(folder / "a"), "b": {"source": str(folder / "b"), "system_prompt": "Be brief."}}
    models = {
        "embed": {"kind": "embedder", "source": "unused/here"},
        "mine": {"kind": "generator", "source": str(folder / "base"), "adapters": adapters},
    }
    Path("serve_config.yaml").write_text(yaml.safe_dump(serve_file(models)))
    for variable, model in [("b", "b"), ("", "mine"), ("mine", "mine")]:
        monkeypatch.setenv("ROUNDHOUSE_ADAPTER", variable)
        with get_client() as client:
            assert answering(client) == model
    monkeypatch.setenv("ROUNDHOUSE_ADAPTER", "c")
    with pytest.raises(ConfigError, match="'c' is none of: mine, a, b"):
        get_client()


@pytest.mark.slow
def test_without_a_config_it_is_the_default_model_with_the_demos(monkeypatch):
    monkeypatch.setenv("ROUNDHOUSE_ADAPTER", "sql")
    question = [{"role": "user", "content": "How many orders were placed in 2024?"}]
    reply = get_client().chat.completions.create(messages=question, temperature=0)
    assert reply.choices[0].message.content.startswith("SELECT COUNT")


@pytest.mark.parametrize(
    ("document", "cause"),
    [
        ({"applications": None}, "serve_config.yaml has no generator"),
        (serve_file({"e": {"kind": "embedder", "source": "a/b"}}), "serve_config.yaml has no generator"),
        (serve_file({"g": {"kind": "generator", "sauce": "a/b"}}), r"applications.0.args.models.g.*'source'"),
    ],
)
def test_a_config_that_gives_no_generator_is_named(document, cause):
    Path("serve_config.yaml").write_text(yaml.safe_dump(document))
    with pytest.raises(ConfigError, match=cause):
        get_client()
