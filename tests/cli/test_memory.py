"""Estimates of memory from headers alone, and the refusal of a model that cannot fit."""

import json
import math

import gguf
import pytest
import yaml

from app.config import EmbedderConfig, GeneratorConfig
from app.errors import LoadError
from app.kernels.memory import weight_nbytes
from app.kernels.selection import kernels_for
from app.models import memory
from app.models.footprint import KEPT_GGUF_TYPES, Footprint
from app.models.interface import LoadOptions
from app.models.memory import MemoryPlan, check_fits
from app.models.registry import load_decoder
from app.quantization.gguf_blocks import DECODERS
from app.sources import fetch
from app.sources.tensor_table import TensorEntry, TensorTable, read_tensor_table
from tests.checkpoints import save_weights
from tests.cli.running import refusal, roundhouse, stand_in
from tests.gguf_files import VOCABULARY, save_gguf
from tests.servers import free_port, serve_file

COMMIT = "1" * 40


def headers(gb_per_layer):
    """Returns the files of a Qwen3-MoE of 16 layers, without their weights. A 16th of it is not experts."""
    config = {"model_type": "qwen3_moe", "num_hidden_layers": 16, "num_attention_heads": 32, "head_dim": 128}
    files = {"config.json": json.dumps(config | {"num_key_value_heads": 4}).encode()}
    modules = ["self_attn.q_proj", *(f"mlp.experts.{expert}.up_proj" for expert in range(15))]
    shape, weight_map = [gb_per_layer * 2**13, 2**12], {}
    entry = {"dtype": "BF16", "shape": shape, "data_offsets": [0, 2 * math.prod(shape)]}
    for layer in range(17):  # the last predicts further tokens, and is not loaded
        tensors = {f"model.layers.{layer}.{module}.weight": entry for module in modules}
        header = json.dumps(tensors).encode()
        files[f"{layer}.safetensors"] = len(header).to_bytes(8, "little") + header
        weight_map |= dict.fromkeys(tensors, f"{layer}.safetensors")
    return files | {"model.safetensors.index.json": json.dumps({"weight_map": weight_map}).encode()}


@pytest.fixture
def model_of_64_gb(tmp_path):
    for name, data in headers(4).items():
        (tmp_path / name).write_bytes(data)
    return str(tmp_path)


@pytest.fixture
def verdict(model_of_64_gb, monkeypatch):
    def refusal_on(ram_gb, gpu_gb=None, gpus=None, **settings):
        monkeypatch.setattr(memory, "device_memory_bytes", lambda _: ram_gb * 2**30)
        monkeypatch.setattr(memory, "gpu_share_bytes", lambda share: gpu_gb and share * gpu_gb * 2**30)
        config = GeneratorConfig(source=model_of_64_gb, **{"arithmetic": "exact"} | settings)
        return MemoryPlan.read(config, {}, gpus or {0: 0}).refusal()

    return refusal_on


def test_a_refusal_names_settings_that_fit(verdict):
    assert verdict(32, arithmetic="fast", dtype="bfloat16", runtime="torch") == (
        "Its weights need at least 64.0 GB, and this machine has 32.0 GB. It would fit with `dtype: auto` "
        "and `runtime: auto` and `quantization: int4`, or with `dtype: auto` and `runtime: auto` and "
        "`expert_cache_gb: 20`, or with `pipeline_stages: 3`, each on a machine like this one."
    )
    assert verdict(1).endswith("Choose a smaller model.")


@pytest.mark.parametrize(
    ("settings", "gb"),
    [
        ({}, 64),
        ({"quantization": "int8"}, 34),
        ({"quantization": "int4"}, 18.24),
        ({"expert_cache_gb": 6}, 10),
        ({"expert_cache_gb": 500}, 64),
        ({"runtime": "torch"}, 128),
        ({"pipeline_stages": 4, "gpus": {3: 0}}, 16),  # a node of a cluster
        ({"pipeline_stages": 4, "gpus": dict.fromkeys(range(4), 0)}, 64),  # one machine
        ({"pipeline_stages": [{"layers": [0, 11]}, {"layers": [12, 15]}], "gpus": {0: 1, 1: 0}}, 16),
    ],
    ids=str,
)
def test_a_model_is_refused_only_below_the_size_of_its_weights(verdict, settings, gb):
    assert verdict(gb, **settings) is None
    assert "and this machine has" in verdict(0.99 * gb, **settings)


def test_a_model_on_a_gpu_is_held_against_its_share_and_not_the_hosts_memory(verdict):
    assert verdict(8, 96, {0: 1}, arithmetic="fast") is None
    assert verdict(8, None, {0: 1}) is None  # the GPU is another machine's
    assert verdict(8, 96, {0: 1}, device="cpu")
    message = verdict(128, 96, {0: 0.5}, arithmetic="fast")
    assert "64.0 GB, and its share of a GPU has 48.0 GB" in message
    assert "with `quantization: int8`, or with `num_gpus: 1`, or with `device: cpu`" in message


def test_a_source_that_holds_only_a_tokenizer_for_a_custom_module_is_not_refused(model_of_64_gb, monkeypatch):
    monkeypatch.setattr(memory, "device_memory_bytes", lambda _: 2**30)
    check_fits(EmbedderConfig(source=model_of_64_gb, factory="mine:build"), {}, {0: 0})
    with pytest.raises(LoadError, match="Choose a smaller model"):
        check_fits(EmbedderConfig(source=model_of_64_gb), {}, {0: 0})


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4, "head_dim": 64}
    folder = tmp_path_factory.mktemp("llama")
    return save_weights(folder, "llama", vocab_size=len(VOCABULARY), pad_token_id=0, **sizes)


@pytest.mark.parametrize(
    "settings", [{}, {"arithmetic": "exact"}, {"quantization": "int8"}, {"runtime": "torch"}], ids=str
)
@pytest.mark.parametrize("as_gguf", [False, True])
def test_the_estimate_is_just_below_what_is_loaded(llama, tmp_path, monkeypatch, as_gguf, settings):
    monkeypatch.setenv("ROUNDHOUSE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("app.kernels.selection.set_torch_threads", lambda _: None)
    source = save_gguf(tmp_path / "m.gguf", llama, "llama", quantised=True) if as_gguf else llama
    config = GeneratorConfig(source=str(source), device="cpu", **settings)
    decoder = load_decoder(fetch(config.source), kernels_for(config, 1), LoadOptions.from_config(config))
    plan = MemoryPlan.read(config, {}, {0: 0})

    assert 0.95 < plan.host_bytes / weight_nbytes(decoder.modules) <= 1
    dtype = decoder.kernels.kv_dtype
    loaded = sum(2 * spec.kv_size * dtype.itemsize for spec in decoder.attention_specs)
    assert plan.model.kv_bytes_per_token(config, on_gpu=False) == loaded


def test_a_split_gguf_files_table_is_the_gguf_packages_and_a_damaged_one_is_left_to_load(llama, tmp_path):
    save_gguf(tmp_path / "m.gguf", llama, "llama", quantised=True, split_max_tensors=12)
    parts = sorted(tmp_path.glob("*.gguf"))
    theirs = [tensor for part in parts for tensor in gguf.GGUFReader(part).tensors]
    assert len(parts) > 1
    assert read_tensor_table(str(parts[0]), None).tensors == [
        (each.name, each.shape.tolist()[::-1], each.tensor_type.name, each.n_bytes) for each in theirs
    ]
    whole = parts[0].read_bytes()
    for damaged in b"", whole[:500], whole[:24] + b"\xff" * 500:
        parts[0].write_bytes(damaged)
        with pytest.raises(LoadError, match="damaged or cut short"):
            read_tensor_table(str(parts[0]), None)
        check_fits(GeneratorConfig(source=str(parts[0])), {}, {0: 0})


def test_the_estimate_knows_which_gguf_types_stay_quantised():
    assert set(filter(KEPT_GGUF_TYPES.fullmatch, gguf.GGMLQuantizationType.__members__)) == set(DECODERS)


def test_check_warns_of_a_hub_model_that_serve_refuses_before_any_download(tmp_path):
    files = headers(2**14)

    def answer(path, _):
        if path.startswith("/api/models/"):
            return 200, {}, json.dumps({"id": "org/huge", "sha": COMMIT}).encode()
        data = files.get(path.rpartition("/")[2]) if "/org/huge/" in path else None
        return (200, {}, data) if data else (404, {"X-Error-Code": "EntryNotFound"}, b"")

    huge = {"kind": "generator", "source": "org/huge", "arithmetic": "exact", "device": "cpu"}
    models = {"huge": huge, "other": {"kind": "embedder", "source": "org/other"}}
    (tmp_path / "serve_config.yaml").write_text(yaml.safe_dump(serve_file(models)))
    with stand_in(answer) as url:
        hub = {"HF_ENDPOINT": url, "HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "0"}
        checked = roundhouse("check", cwd=tmp_path, **hub)
        served = roundhouse("serve", "--port", free_port(), cwd=tmp_path, **hub)

    _, row, warning, unknown, valid = checked.stdout.splitlines()
    assert (checked.returncode, row.split()) == (0, ["huge", "262,144", "GB", "0.061", "GB"])
    assert warning.startswith("Warning: 'huge' cannot be served on this machine. Its weights need at least")
    assert unknown == "The memory of 'other' is unknown. It has no config.json."
    assert valid.endswith("is valid. It serves: huge, other")
    assert refusal(served).startswith("'huge' failed to load: Its weights need at least 262,144 GB, and this")
    assert not list(tmp_path.glob("hub/**/*.safetensors"))


def test_fp4_experts_count_as_two_values_in_a_byte():
    experts = TensorEntry("layers.0.ffn.experts.0.w1.weight", [1024, 512], "I8", 2**19)
    footprint = Footprint(TensorTable({"expert_dtype": "fp4", "num_hidden_layers": 1}, [experts]), True)
    saved, rounded = (GeneratorConfig(source="a/b", quantization=each) for each in (None, "int4"))
    assert (
        footprint.weight_bytes(saved, on_gpu=False) == 2**19 <= footprint.weight_bytes(rounded, on_gpu=False)
    )
