"""DeepSeek-V4 as it is published: by DeepSeek, by llama.cpp's converter and by ds4."""

import json
import math
from functools import cache

import gguf
import pytest
import torch
from safetensors.torch import load_file, save_file

from app.engine.model_runner import DecoderSpec
from app.errors import LoadError
from app.kernels.cpu import CpuKernels
from app.kernels.reference import ReferenceKernels
from app.kernels.torch_storage import TorchWeight
from app.lora.loading import load_adapter
from app.models.interface import LoadOptions
from app.models.registry import load_decoder
from app.models.tensors import CheckpointTensors
from app.sources import fetch
from tests.checkpoints import save_adapter
from tests.gguf_families.record import FOLDER
from tests.models.deepseek_v4 import (
    FLASH,
    LONG_ROWS,
    LONG_TOKENS,
    SMALL,
    expected_with_mtp,
    published_tensors,
    run_with_mtp,
    save_published,
)
from tests.models.families import save_family
from tests.models.parity import TOKENS, expected, load, run_together

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ROUNDHOUSE_CACHE", str(tmp_path / "cache"))


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    folder = save_published(tmp_path_factory.mktemp("published"), SMALL)
    return folder, expected_with_mtp(folder, LONG_TOKENS)


def test_the_publishers_fp8_and_fp4_with_its_mtp_layer(published, kernels):
    folder, exact = published
    torch.testing.assert_close(
        run_with_mtp(folder, folder, kernels, LONG_TOKENS), exact, atol=5e-4, rtol=1e-4
    )


def test_experts_that_stay_on_disk_give_the_same_logits(tmp_path):
    base, kernels = save_family(tmp_path / "base", "deepseek v4"), CpuKernels(2, expert_cache_bytes=200_000)
    [ours] = run_together(load(base, kernels, streams_experts=True), [None], [TOKENS])
    stats = kernels.stats()
    kernels.close()
    torch.testing.assert_close(ours, expected(base, None), atol=5e-4, rtol=1e-4)
    assert stats["expert_misses"] > 0


class ShapeKernels(ReferenceKernels):
    """Kernels that read each matrix, and so have its shape checked, but keep none. They read one expert."""

    def load_weight(self, matrices, bias=None, linear_id=0):
        return TorchWeight([matrix.read().shape for matrix in matrices], bias, linear_id)

    def load_experts(self, experts, bias, linear_id):
        return self.load_weight(experts[-1])


@pytest.mark.slow
def test_every_tensor_of_the_real_model_is_used(tmp_path, monkeypatch):
    tensors = published_tensors(FLASH)
    nbytes = sum(math.prod(shape) * dtype.itemsize for shape, dtype in tensors.values())
    assert (len(tensors), nbytes) == (69_187, 159_609_485_896)  # the totals of the published index

    @cache
    def empty(shape, dtype):
        is_matrix = len(shape) == 2 and dtype not in (torch.float32, torch.long)
        return (
            torch.empty(shape, dtype=dtype, device="meta") if is_matrix else torch.zeros(shape, dtype=dtype)
        )

    opened = []

    def open_without_weights(self, path):
        self._readers = {name: lambda spec=spec: empty(*spec) for name, spec in tensors.items()}
        opened.append(self)
        return set()

    monkeypatch.setattr(CheckpointTensors, "_add_safetensors", open_without_weights)
    (tmp_path / "model.safetensors").touch()
    (tmp_path / "config.json").write_text(json.dumps(FLASH))
    kernels = ShapeKernels(torch.device("cpu"), torch.bfloat16)
    spec = DecoderSpec.from_decoder(load_decoder(tmp_path, kernels, LoadOptions(mtp=tmp_path)))
    opened[0].check_all_used(except_in=[])
    assert round(spec.num_parameters / 1e9) == 13
    assert spec.kv_bytes_per_token < 15_000
    assert spec.state_bytes < 24 * 2**20


def rewrite_gguf(source, path, architecture, rename, metadata):
    """Copy a file's tensors under the names that `rename` yields, and its metadata unless that is None."""
    reader, writer = gguf.GGUFReader(source), gguf.GGUFWriter(path, architecture)
    for key, field in reader.fields.items() if metadata is not None else ():
        if not key.startswith(("GGUF.", "general.architecture")) and key not in metadata:
            writer.add_key_value(key, field.contents(), field.types[0], *field.types[1:2])
    for key, value in (metadata or {}).items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for tensor in reader.tensors:
        for name, data in rename(tensor.name, tensor.data):
            writer.add_tensor(name, data, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def same_name(name, data):
    yield name, data


def ds4_mtp_names(name, data):
    own = name.replace("output_hc", "blk.3.hc_head").replace("nextn.", "").replace("shared_head_", "")
    if own == "blk.3.eh_proj.weight":
        half = data.shape[1] // 2
        yield from [
            ("mtp.0.e_proj.weight", data[:, :half].copy()),
            ("mtp.0.h_proj.weight", data[:, half:].copy()),
        ]
    elif own.startswith("blk.3."):
        yield own.replace("blk.3.", "mtp.0."), data


@pytest.mark.parametrize("tool", ["llama.cpp", "ds4"])
def test_gguf_files_of_the_model_and_of_its_mtp_layer(tmp_path, tool):
    model, mtp = FOLDER / "deepseek-v4.gguf", FOLDER / "deepseek-v4-mtp.gguf"
    if tool == "ds4":
        metadata = dict.fromkeys(["deepseek4.swiglu_clamp_shexp", "deepseek4.embedding_length_out"])
        metadata |= {"deepseek4.nextn_predict_layers": 1}
        model = rewrite_gguf(model, tmp_path / "model.gguf", "deepseek4", same_name, metadata)
        mtp = rewrite_gguf(mtp, tmp_path / "mtp.gguf", "deepseek4_mtp_support", ds4_mtp_names, None)
        with pytest.raises(LoadError, match=r"Name it in `speculation\.mtp`"):
            load(fetch(str(mtp)), CpuKernels(2))
    ours = run_with_mtp(fetch(str(model)), fetch(str(mtp)), CpuKernels(2), LONG_TOKENS)
    exact = load_file(FOLDER / "logits.safetensors")["deepseek v4"]
    torch.testing.assert_close(ours[:, LONG_ROWS], exact, atol=5e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ({"swiglu_clamp_shexp": [10.0, 7.0, 10.0]}, "several limits"),
        ({"attention.compress_ratios": [0, 4, 64]}, "compresses by 64"),
        ({"expert_weights_norm": False}, "expert_weights_norm"),
        ({"expert_gating_func": 2}, "expert_gating_func"),
    ],
)
def test_a_gguf_file_that_would_compute_otherwise_is_refused(tmp_path, setting, cause):
    metadata = {f"deepseek4.{key}": value for key, value in setting.items()}
    file = rewrite_gguf(FOLDER / "deepseek-v4.gguf", tmp_path / "x.gguf", "deepseek4", same_name, metadata)
    with pytest.raises(LoadError, match=cause):
        fetch(str(file))


def test_a_token_without_experts_is_refused(tmp_path):
    base = save_family(tmp_path / "base", "deepseek v4")
    adapter = save_adapter(tmp_path / "a", base, vocab_size=305, modules_to_save=["embed_tokens", "lm_head"])
    with pytest.raises(LoadError, match="adds tokens, but this model has fixed experts"):
        load_adapter(adapter, load(base, CpuKernels(1)))

    tensors = load_file(base / "model.safetensors")
    next(table for name, table in tensors.items() if name.endswith("tid2eid"))[7, 0] = 8
    save_file(tensors, base / "model.safetensors")
    with pytest.raises(LoadError, match=r"tid2eid .* integers from 0 to 7"):
        load(base, CpuKernels(1))
