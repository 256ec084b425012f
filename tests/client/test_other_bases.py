"""A `LocalClient` and adapters that were made for another model."""

import gguf
import numpy as np
import openai
import pytest

from app.models.checkpoint import read_config
from tests.checkpoints import save_decoder


def test_a_gguf_adapter_that_names_another_base_is_loaded_only_if_asked(make, tmp_path):
    config = read_config(base := save_decoder(tmp_path / "tiny-1b-chat"))
    writer = gguf.GGUFWriter(path := tmp_path / "a.gguf", "qwen2")
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_base_model_repo_url(0, "https://huggingface.co/org/tiny-1b")
    for matrix, shape in {"a": (2, config.hidden_size), "b": (config.intermediate_size, 2)}.items():
        writer.add_tensor(f"blk.0.ffn_up.weight.lora_{matrix}", np.ones(shape, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()

    client = make(base, adapters={})
    with pytest.raises(openai.BadRequestError, match="trained on 'org/tiny-1b'"):
        client.load_adapter("a", path)
    fingerprint = client.load_adapter("a", path, ignore_base_mismatch=True)
    assert client.completions.create(model="a", prompt="Hi", max_tokens=1).system_fingerprint == fingerprint
