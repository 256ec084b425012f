"""What all parts of a run have in common: the device, the arithmetic and the amount of work."""

import gc
import random
from dataclasses import dataclass, field

import torch

from app.quantization.formats import dtype_name


@dataclass(frozen=True)
class Workload:
    checked_prompts: tuple[int, ...]  # their lengths, on both sides of a KV block's end
    checked_tokens: int
    context: int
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
        context=8192,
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
        context=32,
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

    def release(self) -> None:
        """Give back the memory of models that are done with, so that only one need fit the GPU."""
        gc.collect()
        torch.cuda.empty_cache()
