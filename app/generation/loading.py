"""From a config and a folder to a decoder and a KV pool that fit each other."""

from dataclasses import dataclass
from pathlib import Path

from app.config import GeneratorConfig
from app.devices import dtype_name, pick_device, pick_dtype
from app.errors import LoadError
from app.generation.blocks import BlockPool
from app.generation.checkpoint import Tensors, read_config, weight_files
from app.generation.decoder import Decoder, check_supported, kv_values_per_token
from app.generation.scheduler import Scheduler
from app.kernels import pick_kernels
from app.kernels.interface import Span
from app.sources import fingerprint

# Prompt tokens in a step. Running streams pause while they are computed, and a GPU gets through more.
PREFILL_BUDGET = {"cpu": 256, "mps": 512, "cuda": 4096}


@dataclass(frozen=True)
class Base:
    decoder: Decoder
    scheduler: Scheduler
    context_length: int
    fingerprint: str
    warnings: list[str]


def load_base(config: GeneratorConfig, folder: Path, threads: int) -> Base:
    model = read_config(folder)
    check_supported(model)
    device = pick_device(config)
    kernels = pick_kernels(device, pick_dtype(config, device), threads)

    token_bytes = kv_values_per_token(model) * kernels.dtype.itemsize
    blocks = int(config.kv_cache_gb * 2**30) // (token_bytes * kernels.block_size)
    capacity, longest = blocks * kernels.block_size, model.max_position_embeddings
    context_length = config.context_length or min(longest, capacity)
    too_small = f"`kv_cache_gb: {config.kv_cache_gb}` holds {capacity} tokens of this model"
    if context_length > longest:
        raise LoadError(f"`context_length: {context_length}` is more than this model's {longest} positions.")
    if not 0 < context_length <= capacity:
        raise LoadError(f"{too_small}, too few for a context of {context_length or longest}.")
    shortened = config.context_length is None and capacity < longest
    warnings = [f"{too_small}, so its context is that and not {longest}."] if shortened else []

    files = weight_files(folder)
    decoder = Decoder(model, Tensors(files), kernels, context_length, blocks)
    decoder.forward([0], [Span(0, 1, [0])], [0])  # compiles the kernels before any request waits for them
    scheduler = Scheduler(BlockPool(blocks), kernels.block_size, PREFILL_BUDGET[device.type])
    identity = fingerprint([folder / "config.json", *files], dtype_name(kernels.dtype))
    return Base(decoder, scheduler, context_length, identity, warnings)
