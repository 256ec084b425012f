"""What `roundhouse serve` settles before it starts Ray."""

import socket

import pytest
from ray.serve.schema import HTTPOptionsSchema

from app.cli.config_file import check_document
from app.cli.resources import check_resources, deployment_requirements
from app.cli.server import check_addresses, server_url
from app.cli.single_model import single_model_config
from app.errors import ConfigError
from tests.cli.running import refusal, roundhouse
from tests.servers import free_port, serve_file

SUPPLY = {"CPU": 4, "GPU": 2, "memory": 100, "disk": 1}


def config(deployment, **model):
    models = {"chat": {"kind": "generator", "source": "org/model"} | model}
    return check_document(serve_file(models, [{"name": "chat"} | deployment]), "The file")


def actor(**options):
    return {"ray_actor_options": options}


@pytest.mark.parametrize(
    ("deployment", "model", "message"),
    [
        (actor(num_cpus=2) | {"num_replicas": 3}, {}, "6 CPUs (chat 3 x 2), and this machine has 4. Lower"),
        (actor() | {"autoscaling_config": {"min_replicas": 5, "max_replicas": 9}}, {}, "5 CPUs"),
        (actor(num_gpus=3), {}, "3 GPUs (chat 3), and this machine has 2"),
        (actor(num_gpus=0.6) | {"num_replicas": 3}, {}, "3 GPUs (chat 3 x 0.6)"),
        (actor(memory=200), {}, "200 bytes"),
        (actor(resources={"tpu": 1}), {}, "1 of 'tpu' (chat 1), and this machine has 0. Remove"),
        (actor(accelerator_type="H100"), {}, "'accelerator_type:H100'"),
        ({"num_replicas": 2, "max_replicas_per_node": 1}, {}, "2 nodes for 'chat'"),
        ({}, {"pipeline_stages": 16}, "4.25 CPUs"),
        ({}, {"pipeline_stages": 3, "device": "cuda"}, "3 GPUs"),
        ({}, {"pipeline_stages": [{"resources": {"disk": 1}}] * 2}, "2 of 'disk'"),
    ],
)
def test_what_one_machine_can_never_supply_is_refused(deployment, model, message):
    with pytest.raises(ConfigError) as caught:
        check_resources(config(deployment, **model), SUPPLY)
    assert message in caught.value.message


def test_an_exact_fit_and_room_to_grow_pass_and_a_sleeper_only_warns():
    assert check_resources(config(actor(num_cpus=0.1) | {"num_replicas": 40}), SUPPLY) == []
    assert check_resources(config(actor() | {"num_replicas": "auto"}), SUPPLY) == []
    asleep = actor(num_gpus=4) | {"autoscaling_config": {"min_replicas": 0}}
    [warning] = check_resources(config(asleep), SUPPLY)
    assert warning.startswith("Warning: 'chat' can never wake.")


def test_the_command_refuses_a_port_in_use_and_too_few_cpus():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        line = refusal(roundhouse("serve", "--port", port))
    assert line.startswith(f"Cannot listen on 127.0.0.1:{port}: the port is in use.")
    assert "Errno" not in line

    line = refusal(roundhouse("serve", "--port", free_port(), RAY_OVERRIDE_RESOURCES='{"CPU": 1}'))
    assert line.startswith("The config needs 1.5 CPUs (chat 1, embed 0.25, auto 0.25)")


def test_the_grpc_port_must_be_free_and_not_that_of_http():
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as taken:  # as another server's gRPC has it
        port = taken.getsockname()[1]
        line = refusal(roundhouse("serve", "--port", free_port(), "--grpc-port", port))
    assert line.startswith(f"Cannot listen on 127.0.0.1:{port}: the port is in use.")
    assert "--grpc-port" in line

    file = config({})
    file.serve.http_options = HTTPOptionsSchema(host="127.0.0.1", port=port)
    file.override("grpc_port", port)
    assert file.serve.applications[0].args["grpc_port"] == port
    with pytest.raises(ConfigError, match=f"HTTP has port {port}"):
        check_addresses(file)


def test_two_applications_cannot_share_a_grpc_port():
    document = serve_file({"chat": {"kind": "generator", "source": "org/model"}})
    [first] = document["applications"]
    document["applications"].append(first | {"name": "second", "route_prefix": "/second"})
    with pytest.raises(ConfigError, match="several applications"):
        check_document(document, "The file").override("grpc_port", 50051)
    first["args"]["grpc_port"] = 50051
    with pytest.raises(ConfigError, match="50051 is also the port of HTTP or of another application"):
        check_document(document, "The file")


@pytest.mark.parametrize(
    ("host", "url"), [("0.0.0.0", "http://127.0.0.1:80"), ("::1", "http://[::1]:80"), ("a", "http://a:80")]
)
def test_the_printed_url_can_be_opened(host, url):
    assert server_url(HTTPOptionsSchema(host=host, port=80)) == url


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("Qwen/Qwen2.5-0.5B-Instruct", "Qwen2.5-0.5B-Instruct"),
        ("org/repo:small-q8_0.gguf", "small-q8_0"),
        ("../my model (2)/", "my-model-2"),
        (".", "my-model-2"),
        ("org/ingress", "model"),
    ],
)
def test_one_model_is_named_after_its_source(tmp_path, monkeypatch, source, name):
    (tmp_path / "my model (2)").mkdir()
    monkeypatch.chdir(tmp_path / "my model (2)")
    assert list(single_model_config(source, None, [], gpu=False).models["roundhouse"].owners) == [name]


@pytest.mark.parametrize("gpu", [False, True])
def test_one_model_takes_a_gpu_if_there_is_one(gpu):
    [(app, models)] = single_model_config(
        "org/model", "chat", [("a", "org/a"), ("b", "org/b")], gpu
    ).applications
    assert list(models.owners) == ["chat", "a", "b"]
    assert ("GPU" in deployment_requirements(app, models)["chat"].per_replica) == gpu


@pytest.mark.parametrize(
    ("name", "adapters", "message"),
    [
        ("a b", [], "'a b' cannot be a name"),
        (None, [("a", "org/a"), ("a", "org/b")], "The name 'a' is taken"),
        (None, [("model", "org/a")], "The name 'model' is taken"),
        (None, [("a", "./gone")], "--adapter a: There is no folder"),
    ],
)
def test_a_mistake_in_the_flags_is_named(name, adapters, message):
    with pytest.raises(ConfigError, match=message):
        single_model_config("org/model", name, adapters, gpu=False)


def test_flags_that_would_be_ignored_are_refused():
    assert "need --model" in refusal(roundhouse("serve", "--adapter", "a=./demos/sql"))
    assert "not both" in refusal(roundhouse("serve", "serve_config.yaml", "--model", "org/model"))
