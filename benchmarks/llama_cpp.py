"""GGUF files as llama.cpp's own tools make them. They are made once and kept."""

import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np
import torch

from app.sources import cache_folder, fetch


@dataclass(frozen=True)
class LlamaCpp:
    server: Path  # a natively built llama-server, with llama-quantize beside it
    source: Path  # its source tree, for the converters

    def model(self, name: str, kind: str) -> Path:
        """Return a hub model as a file of one type, such as `f16` or `q4_k_m`."""
        path = _path(name, kind)
        if kind in ("f16", "q8_0"):
            flags = ["--no-mtp"] if "Qwen3.5" in name else []  # or the converter insists on such a layer
            return self._convert("convert_hf_to_gguf.py", path, kind, fetch(name), *flags)
        if not path.exists():
            quantize, draft = self.server.with_name("llama-quantize"), path.with_suffix(".part")
            if kind.startswith(("iq1", "iq2", "iq3")):  # a flat importance matrix is enough for timing
                original = self.model(name, "q8_0")
                importance = _write_flat_importance(original, _path(name, "importance"))
                _run(quantize, "--allow-requantize", "--imatrix", importance, original, draft, kind)
            else:
                _run(quantize, self.model(name, "f16"), draft, kind)
            draft.rename(path)
        return path

    def mmproj(self, name: str) -> Path:
        """Return a model's vision tower in 16 bits, of the type that llama.cpp runs faster on this CPU."""
        kind = "bf16" if torch.cpu.get_capabilities().get("avx512_bf16") else "f16"
        path = _path(f"mmproj-{Path(name).name}", kind)
        return self._convert("convert_hf_to_gguf.py", path, kind, fetch(name), "--mmproj")

    def adapter(self, base: str, folder: Path) -> Path:
        path = _path(f"{base}-{folder.name}", "f16")
        return self._convert("convert_lora_to_gguf.py", path, "f16", folder, "--base", fetch(base))

    def _convert(self, script: str, path: Path, kind: str, *arguments: Path | str) -> Path:
        if not path.exists():
            draft = path.with_suffix(".part")
            _run(sys.executable, self.source / script, *arguments, "--outtype", kind, "--outfile", draft)
            draft.rename(path)
        return path


def _path(name: str, kind: str) -> Path:
    return cache_folder("benchmarks") / f"{Path(name).name}-{kind}.gguf"


def _write_flat_importance(model: Path, path: Path) -> Path:
    """Write an importance matrix in which all inputs of a model's layers matter alike."""
    writer = gguf.GGUFWriter(path, "imatrix")
    writer.add_type("imatrix")
    writer.add_array("imatrix.datasets", ["flat"])
    writer.add_uint32("imatrix.chunk_count", 1)
    writer.add_uint32("imatrix.chunk_size", 1)
    for tensor in gguf.GGUFReader(model).tensors:
        if tensor.name.startswith("blk.") and len(tensor.shape) > 1:
            experts = int(tensor.shape[2:].prod())
            writer.add_tensor(f"{tensor.name}.in_sum2", np.ones((experts, int(tensor.shape[0])), np.float32))
            writer.add_tensor(f"{tensor.name}.counts", np.ones((experts, 1), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _run(*command: Path | str) -> None:
    run = subprocess.run(command, capture_output=True, text=True)
    if run.returncode:
        raise RuntimeError(f"{command[0]} {command[1]} failed:\n{run.stderr[-2000:]}")
