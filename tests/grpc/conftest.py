"""The gRPC server and the registry's stores in one process, over a scripted backend."""

from contextlib import ExitStack, contextmanager

import pytest

from app.grpc.server import GrpcServer
from tests.grpc.client import Client
from tests.registry.in_process import MODELS, serving

MORE_MODELS = {
    "other": {"kind": "generator", "source": "org/other"},
    "rank": {"kind": "reranker", "source": "org/reranker"},
}


@contextmanager
def serving_grpc(state_dir, api_key=None, tls=None, **args):
    """Gives a gRPC client without a key, with the server's `backend` and an admin's `http` client."""
    with serving(state_dir, api_key, MODELS | MORE_MODELS, **args) as http:

        async def start():
            server = GrpcServer(http.registry.gateway, http.app.state.keys)
            return server, await server.start("127.0.0.1", 0, tls)

        server, port = http.portal.call(start)
        client = Client(port)
        client.http, client.backend, client.server = http, http.backend, server
        try:
            yield client
        finally:
            http.portal.call(server.stop, 5)


@pytest.fixture
def connect(tmp_path):
    """Starts an ingress. Those of one test share their saved state."""
    with ExitStack() as stack:
        yield lambda **options: stack.enter_context(serving_grpc(tmp_path, **options))


@pytest.fixture
def client(connect):
    return connect()


@pytest.fixture
def chat(client):
    """A client that names the model `chat` in each call."""
    return client.using(model="chat")


def team(client, name, **limits):
    """A client with a new key."""
    key = client.http.post("/v1/keys", json={"name": name, **limits}).raise_for_status().json()["key"]
    return client.using(authorization=f"Bearer {key}")
