"""GGUF files as llama.cpp's own tools make them. They are made once and kept."""

import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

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


def _run(*command: Path | str) -> None:
    run = subprocess.run(command, capture_output=True, text=True)
    if run.returncode:
        raise RuntimeError(f"{command[0]} {command[1]} failed:\n{run.stderr[-2000:]}")
