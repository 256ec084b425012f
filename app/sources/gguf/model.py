"""Converts a GGUF model into a folder with a transformers config and tokenizer.

Float tensors are copied into `model.safetensors`. Quantised ones stay where they are: the folder gets a link
to each GGUF file, and an index.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import torch
from gguf import LlamaFileType
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig

from app.sources.gguf import mmproj
from app.sources.gguf.config import model_config
from app.sources.gguf.header import ROPE_TENSORS, GgufHeader
from app.sources.gguf.tensors import GgufMatrix, transformers_tensors, undo_rope_order
from app.sources.gguf.tokenizer import model_tokenizer
from app.sources.gguf.tokens import generation_config
from app.sources.model_config import GGUF_INDEX, ONLY_MTP_LAYER, TOWER_WARNING
from app.sources.tokenizer_files import GENERATION_CONFIG

# A model of these types, which transformers may have to run, is checked against transformers' own modules.
_NAMED_BY_TRANSFORMERS = ("gemma2", "gemma3_text", "gpt2", "llama", "phi3", "qwen2", "qwen3")
# The one dtype of a file without quantised tensors. It is float16 for any other type of file.
_DTYPES = {LlamaFileType.ALL_F32: torch.float32, LlamaFileType.MOSTLY_BF16: torch.bfloat16}


def convert(files: list[Path], folder: Path, mmproj_file: Path | None = None) -> None:
    """Convert a model, which may be split over several files, and any vision tower."""
    header = GgufHeader(*files)
    if header.architecture == "deepseek4_mtp_support":
        _convert_mtp_layer(files, folder)
        return
    config, generation, matrices = model_config(header), generation_config(header), _matrices(files)
    is_plain = config.model_type in _NAMED_BY_TRANSFORMERS
    tensors = dict(
        _plain_tensors(matrices, header, config) if is_plain else transformers_tensors(matrices, config)
    )
    if mmproj_file:
        _add_tower(mmproj_file, header, config, folder)
    dtype = _DTYPES.get(header.metadata.get("general.file_type", -1), torch.float16)
    _save(config, tensors, files, folder, dtype if is_plain else None)
    (folder / GENERATION_CONFIG).write_text(json.dumps(generation))
    model_tokenizer(header).save_pretrained(folder)


def _convert_mtp_layer(files: list[Path], folder: Path) -> None:
    """Convert ds4's file of DeepSeek-V4's MTP layer, which has no tokenizer and almost no settings."""
    matrices = {name.replace("mtp.", "blk.", 1): matrix for name, matrix in _matrices(files).items()}
    num_experts = len(matrices["blk.0.ffn_gate_inp.weight"])
    config = AutoConfig.for_model("deepseek_v4", n_routed_experts=num_experts, **{ONLY_MTP_LAYER: True})
    tensors = transformers_tensors(matrices, config)
    _save(config, {name.replace("model.layers.", "mtp."): each for name, each in tensors}, files, folder)


def _matrices(files: list[Path]) -> dict[str, GgufMatrix]:
    return {
        tensor.name: GgufMatrix.of(tensor, _link_name(number))
        for number, file in enumerate(files)
        for tensor in gguf.GGUFReader(file).tensors
        if tensor.name not in ROPE_TENSORS
    }


def _save(
    config: PreTrainedConfig,
    tensors: dict[str, GgufMatrix | torch.Tensor],
    files: list[Path],
    folder: Path,
    dtype: torch.dtype | None = None,
) -> None:
    """Write a config and its tensors. If none is quantised, they all get any `dtype`."""
    floats = {name: each.contiguous() for name, each in tensors.items() if isinstance(each, torch.Tensor)}
    index = {name: each.index_entry() for name, each in tensors.items() if isinstance(each, GgufMatrix)}
    if index:
        config.quantization_config = {"quant_method": "gguf"}
    elif dtype:
        floats = {name: tensor.to(dtype) for name, tensor in floats.items()}
    config.save_pretrained(folder)
    save_file(floats, folder / "model.safetensors", {"format": "pt"})
    if index:
        (folder / GGUF_INDEX).write_text(json.dumps(index))
        for number, file in enumerate(files):
            (folder / _link_name(number)).symlink_to(file.resolve())


def _add_tower(file: Path, header: GgufHeader, config: PreTrainedConfig, folder: Path) -> None:
    """Convert an `mmproj` file. If it cannot be used, the model is served as its text model."""
    folder.mkdir(exist_ok=True)
    if sections := header.get("rope.dimension_sections"):
        config.rope_parameters |= {"mrope_section": sections[:3]}
    try:
        mmproj.convert(file, header, config, folder)
    except OSError:
        raise
    except Exception as error:  # a damaged file fails in many ways
        (folder / TOWER_WARNING).write_text(
            f"It takes no images, as {file.name} cannot be used: {str(error).rstrip('.')}."
        )


def _link_name(number: int) -> str:
    return f"part-{number:05}.gguf"


def _transformers_names(header: GgufHeader, config: PreTrainedConfig) -> dict[str, str]:
    """Return the name of the model's parameter for each of the file's tensors."""
    with torch.device("meta"):
        model: Any = AutoModelForCausalLM.from_config(config)
    name_map = gguf.get_tensor_name_map(
        gguf.MODEL_ARCH[header.architecture.upper()], config.num_hidden_layers
    )
    names = {
        name_map.get_name(name, (".weight", ".bias")) or name: name for name, _ in model.named_parameters()
    }
    if missing := names.keys() - header.tensors:
        raise ValueError(f"it lacks the tensor {min(names[name] for name in missing)}")
    if unused := header.tensors - ROPE_TENSORS - names.keys():
        raise ValueError(f"{len(unused)} of its tensors would go unused")
    return names


def _plain_tensors(
    matrices: dict[str, GgufMatrix], header: GgufHeader, config: PreTrainedConfig
) -> Iterator[tuple[str, GgufMatrix | torch.Tensor]]:
    """Do `transformers_tensors` for a model whose every tensor is one parameter of transformers'."""
    names = _transformers_names(header, config)
    for name, matrix in matrices.items():
        matrix = undo_rope_order(name, matrix, config)
        if matrix.is_quantized:
            yield names[name], matrix
            continue
        values = matrix.floats().squeeze(1)
        if config.model_type.startswith("gemma") and name.endswith("norm.weight"):
            values = values.float() - 1
        is_transposed = config.model_type == "gpt2" and name.startswith("blk.") and values.ndim == 2
        yield names[name], values.T if is_transposed else values
