import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from app.config import GeneratorConfig
from app.sources import fetch
from tests.checkpoints import save_adapter, save_decoder
from tests.text.asking import EngineWithAdapters


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    save_decoder(folder / "base")
    save_adapter(folder / "a", folder / "base", seed=1)
    save_adapter(folder / "b", folder / "base", seed=2, r=3, use_rslora=True)
    weights = shutil.copytree(folder / "a", folder / "nan") / "adapter_model.safetensors"
    save_file({name: tensor * torch.nan for name, tensor in load_file(weights).items()}, weights)
    return folder


@pytest.fixture
def start(folder):
    started = []

    def start(base=folder / "base", adapters=None, **config):
        adapters = {name: folder / name for name in ("a", "b", "nan")} if adapters is None else adapters
        config = GeneratorConfig(source=str(base), **config)
        draft = config.draft_model and fetch(config.draft_model)
        started.append(EngineWithAdapters(config, base, adapters, 2, draft))
        return started[-1]

    yield start
    for generator in started:
        generator.close()
