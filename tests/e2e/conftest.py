import pytest

from tests.checkpoints import save_adapter, save_decoder
from tests.e2e.lessons import teach
from tests.servers import MINILM, free_port, serve_file, start_server
from tests.steering import save_directions


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A random Qwen2 whose context is long enough to keep a slot busy, and three adapters for it."""
    folder = tmp_path_factory.mktemp("tiny")
    base = save_decoder(folder / "base", "qwen2", max_position_embeddings=32768)
    adapters = [save_adapter(folder / f"adapter{seed}", base, seed=seed) for seed in (1, 2, 3)]
    return str(base), [str(adapter) for adapter in adapters]


@pytest.fixture(scope="session")
def steering(tiny, tmp_path_factory):
    return save_directions(tmp_path_factory.mktemp("steering"), tiny[0])


@pytest.fixture(scope="session")
def server(tiny, steering, tmp_path_factory):
    """One server for every test that leaves it as it was. `tiny` has two slots and a queue of two."""
    base, adapters = tiny
    taught = str(teach(tmp_path_factory.mktemp("taught"), base))
    generator = {"kind": "generator", "source": base, "max_tokens": 30000, "kv_cache_gb": 0.1, "threads": 1}
    models = {
        "tiny": generator
        | {"adapters": {"a": adapters[0], "b": adapters[1], "taught": taught}, "max_queue_wait_s": 8}
        | {"steering": steering},
        "embed": {"kind": "embedder", "source": MINILM, "max_inputs": 4096, "max_queue_wait_s": 0},
        "narrow": {"kind": "embedder", "source": MINILM, "threads": 1, "max_queue_wait_s": 0.5},
        "sleepy": generator | {"queue": False},
    }
    deployments = [
        {"name": "tiny", "max_ongoing_requests": 2, "max_queued_requests": 2},
        {"name": "narrow", "max_ongoing_requests": 1, "max_queued_requests": 1},
        {
            "name": "sleepy",
            "max_ongoing_requests": 4,
            "max_queued_requests": 1,  # fewer than the slots, so that Ray alone would refuse a burst
            "autoscaling_config": {"min_replicas": 0, "max_replicas": 1, "target_ongoing_requests": 2},
        },
    ]
    document = serve_file(models, deployments, max_request_mib=8, grpc_port=free_port())
    with start_server(document, api_key="secret") as server:
        yield server


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item):
    """Stop the shared server after its last test, because even when idle it takes CPU from the others."""
    server = item.funcargs.get("server")
    result = yield
    users = [
        each for each in item.session.items if "server" in each.fixturenames and "e2e" in each.path.parts
    ]
    if server and item is users[-1]:
        server.stop()
    return result
