import pytest

from app.client import LocalClient
from tests.checkpoints import save_adapter, save_decoder
from tests.tokenizer_cache import tokenizer_cache  # noqa: F401


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    save_decoder(folder / "base", max_position_embeddings=32768)
    for seed, name in enumerate("ab"):
        save_adapter(folder / name, folder / "base", seed=seed)
    return folder


@pytest.fixture
def make(folder):
    made = []

    def make(source=folder / "base", **settings):
        settings = {"adapters": {name: folder / name for name in "ab"}, "max_tokens": 30000} | settings
        made.append(LocalClient(source, **settings))
        return made[-1]

    yield make
    for client in made:
        client.close()
