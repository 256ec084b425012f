"""What all parts of a run have in common: the device, the arithmetic and the amount of work."""

import gc
import random
from dataclasses import dataclass, field
from pathlib import Path

import torch

from app.config import GeneratorConfig
from app.quantization.formats import dtype_name


@dataclass(frozen=True)
class Workload:
    checked_prompts: tuple[int, ...]  # their lengths, on both sides of a KV block's end
    checked_tokens: int
    long_prompt: int
    image_side: int  # in pixels
    sequences: int
    adapters: int
    tokens_in: int
    tokens_out: int
    texts: int
    longest_text: int
    repeats: int
    copied_bytes: int  # to measure bandwidth: far more than any cache holds


WORKLOADS = {
    # The last prompt is more than one step's budget, so it is read in chunks while the others decode.
    "cuda": Workload(
        checked_prompts=(1, 15, 64, 129, 700, 4500),
        checked_tokens=20,
        long_prompt=8000,
        image_side=896,
        sequences=64,
        adapters=32,
        tokens_in=128,
        tokens_out=64,
        texts=1024,
        longest_text=200,
        repeats=5,
        copied_bytes=2**30,
    ),
    # Triton's interpreter takes milliseconds for each program of each kernel.
    "cpu": Workload(
        checked_prompts=(2, 5, 15),
        checked_tokens=3,
        long_prompt=20,
        image_side=64,
        sequences=2,
        adapters=2,
        tokens_in=3,
        tokens_out=2,
        texts=8,
        longest_text=40,
        repeats=1,
        copied_bytes=2**26,
    ),
}


@dataclass(frozen=True)
class Setting:
    device: torch.device
    dtype: torch.dtype
    runtime: str  # the generator's, as in its config
    threads: int
    draw: random.Random = field(default_factory=random.Random)

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def work(self) -> Workload:
        return WORKLOADS[self.device.type]

    @property
    def placement(self) -> dict[str, str]:
        """The keys that every backend's config has."""
        return {"device": self.device.type, "dtype": dtype_name(self.dtype)}

    def generator_config(self, folder: Path, runtime: str | None = None) -> GeneratorConfig:
        """Return a generator's config, which on a GPU is the default unless another dtype was asked for."""
        runtime = runtime or self.runtime
        return GeneratorConfig(
            source=str(folder),
            runtime="auto" if self.on_gpu and runtime == "triton" else runtime,
            arithmetic="exact" if self.dtype == torch.float32 else "fast",
            **self.placement,
        )

    @property
    def fast_runtime(self) -> str:
        """The runtime that a generator should report."""
        return "triton" if self.on_gpu or self.runtime == "triton" else "numba"

    def release(self) -> None:
        """Give back the memory of models that are done with, so that only one need fit the GPU."""
        gc.collect()
        torch.cuda.empty_cache()
