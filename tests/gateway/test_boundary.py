"""The protocols only translate. They call the gateway's methods or an admin service."""

import ast
from pathlib import Path

import app

PROTOCOLS = "http", "grpc", "protocol"
INTERNALS = {"view", "registry", "records", "meter", "queues", "request_counts", "trial_load"}


def reaches_inside(node):
    if not isinstance(node, ast.Attribute):
        return False
    owner = ast.unparse(node.value)
    if owner.endswith("gateway.config"):  # it is for the server's own settings; `describe` gives a model's
        return node.attr in ("models", "generators", "routers")
    return owner.endswith("gateway") and node.attr in INTERNALS


def test_no_protocol_reaches_into_the_gateway():
    paths = [path for name in PROTOCOLS for path in Path(app.__file__).with_name(name).rglob("*.py")]
    uses = [
        f"{path}:{node.lineno}"
        for path in paths
        for node in filter(reaches_inside, ast.walk(ast.parse(path.read_text())))
    ]
    assert paths
    assert uses == []
