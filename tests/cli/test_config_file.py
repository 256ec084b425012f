from pathlib import Path

import pytest
import yaml

from app.cli.config_file import read_config_file
from app.errors import ConfigError
from tests.cli.running import roundhouse
from tests.servers import ROOT, serve_file

DEFAULT = (ROOT / "serve_config.yaml").read_text()


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    return tmp_path / "config.yaml"


@pytest.mark.parametrize(
    ("text", "names"),
    [
        (DEFAULT, "chat sql json embed auto"),
        ("\ufeff" + DEFAULT.replace("\n", "\r\n"), "chat sql json embed auto"),
        ((ROOT / "configs/qwen-designgym.yaml").read_text(), "base sft grpo smoke"),
    ],
    ids=["default", "saved-on-windows", "qwen"],
)
def test_the_shipped_configs_are_valid(path, text, names):
    path.write_bytes(text.encode())
    assert list(read_config_file(path).models["roundhouse"].owners) == names.split()


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("./demos/sql", "~no-such-user/sql", "sql.source: '~no-such-user/sql' is in the home of no user"),
        ("port: 8000", "port: 2024-13-45", "month must be in 1..12"),
        ("http_options", "http_option", "http_option: unknown key (did you mean 'http_options'?)"),
        ("max_queued_requests: 256", "max_queue: 256", "deployments.1.max_queue: unknown key"),
        ("num_cpus: 1", "cpus: 1", "ray_actor_options.cpus: unknown key (did you mean 'num_cpus'?)"),
        ("max_replicas", "max_replica", "autoscaling_config.max_replica: unknown key"),
        ("min_replicas: 1", "min_replicas: 9", "autoscaling_config: max_replicas (1) must be greater"),
        ("max_ongoing_requests: 64", "max_ongoing_requests: many", "deployments.1.max_ongoing_requests"),
        ("max_queued_requests: 256", "max_queued_requests: 0", "`queue: false`"),
        ("- name: embed", "- name: embeder", "no deployment 'embeder' (did you mean 'embed'?)"),
        ("- name: embed", "- name: sql", "no deployment 'sql' (did you mean 'chat'?)"),
        ("- name: embed", "- name: chat", "'chat' is listed twice"),
        ("json: ./demos", "sql: ./demos", "'sql' is given twice"),
        ("./demos/sql", "./demos/slq", "args.models.chat.adapters.sql: There is no folder"),
        ("sentence-transformers/all-MiniLM-L6-v2", "org/it:f16.gguf", "embed.source: only a generator and"),
        ("HuggingFaceTB/SmolLM2-360M-Instruct", "smol.gguf", "chat.source: There is no file"),
        ("verbosity.gguf", "verbose.f32", "args.models.chat.steering.verbosity: There is no file"),
        ("routes.csv", "route.csv", "args.models.auto.examples: "),
        (
            "database: sql",
            "databases: sql",
            "no example has the label 'databases' (did you mean 'database'?)",
        ),
        ("default: chat", "defualt: chat", "applications.0.args.models.auto: unknown key 'defualt'"),
        ("app.main:build", "app.main:biuld", "none has `import_path: app.main:build`"),
        ("    args:", "\targs:", "line 9"),
        (DEFAULT, "", "must be a mapping"),
    ],
    ids=lambda value: value[:24],
)
def test_a_mistake_anywhere_in_the_file_is_named(path, right, wrong, message):
    path.write_text(DEFAULT.replace(right, wrong))
    with pytest.raises(ConfigError) as caught:
        read_config_file(path)
    assert message in caught.value.message


def test_check_says_what_is_served_or_exits_with_the_cause():
    valid, missing = roundhouse("check"), roundhouse("check", "nothing.yaml")

    assert (valid.returncode, valid.stdout.split(": ")[-1]) == (0, "chat, sql, json, embed, auto\n")
    assert (missing.returncode, missing.stderr) == (
        1,
        "Cannot read nothing.yaml: No such file or directory.\n",
    )


def test_without_a_path_the_working_folders_file_comes_before_the_default(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    chat = read_config_file(None).models["roundhouse"].generators["chat"]
    assert Path(chat.adapters["sql"].source).samefile(ROOT / "demos/sql")
    assert Path(chat.steering["verbosity"].source).samefile(ROOT / "demos/verbosity.gguf")

    (tmp_path / "serve_config.yaml").symlink_to("gone.yaml")
    with pytest.raises(ConfigError, match=r"Cannot read serve_config\.yaml"):
        read_config_file(None)


def test_check_names_the_checkpoints_of_a_trainers_folder(path, tmp_path):
    for step in (5, 10):
        (tmp_path / f"run/checkpoint-{step}").mkdir(parents=True)
    path.write_text(DEFAULT.replace("./demos/sql", str(tmp_path / "run")))
    with pytest.raises(ConfigError, match="checkpoints checkpoint-5, checkpoint-10"):
        read_config_file(path)


def test_an_adapter_is_a_source_of_an_encoder_but_not_of_a_generator(path):
    models = {kind: {"kind": kind, "source": "./demos/sql"} for kind in ("reranker", "router", "generator")}
    path.write_text(yaml.safe_dump(serve_file(models)))
    with pytest.raises(
        ConfigError, match=r"generator.source: .* is a LoRA adapter.*under `adapters`"
    ) as caught:
        read_config_file(path)
    assert caught.value.message.count("is a LoRA adapter") == 1
