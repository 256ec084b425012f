from functools import cache

import pytest

from app.config import GeneratorConfig
from tests.images.models import save_vision_adapter, save_vision_model
from tests.text.asking import EngineWithAdapters


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """Returns a family's base model, and an adapter on all of its linear layers."""

    @cache
    def saved(family):
        base = save_vision_model(tmp_path_factory.mktemp(family), family)
        return base, save_vision_adapter(tmp_path_factory.mktemp(f"{family}-adapter"), base)

    return saved


@pytest.fixture
def start():
    started = []

    def start(base, adapters=None, **config):
        config = GeneratorConfig(**{"source": str(base), "arithmetic": "exact", "kv_cache_gb": 0.01} | config)
        started.append(EngineWithAdapters(config, base, adapters or {}, 2, config.draft_model and base))
        return started[-1]

    yield start
    for engine in started:
        engine.close()
