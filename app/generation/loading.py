"""From a config and its folders to decoders, a KV pool and a scheduler that fit each other."""

from dataclasses import dataclass
from pathlib import Path

from transformers import AutoTokenizer

from app.config import DiskCacheConfig, GeneratorConfig
from app.devices import dtype_name, pick_device, pick_dtype
from app.errors import LoadError
from app.generation.block_bytes import BlockBytes
from app.generation.block_files import BlockFiles
from app.generation.blocks import BlockPool
from app.generation.checkpoint import Tensors, read_config, weight_files
from app.generation.decoder import Decoder
from app.generation.driven import DrivenDecoder
from app.generation.engine import Engine
from app.generation.native import NativeDecoder, is_llama_shaped
from app.generation.scheduler import Scheduler
from app.generation.speculation import Drafter, DraftModel, Lookup, Speculator
from app.kernels import pick_kernels
from app.kernels.interface import Kernels, Span
from app.sources import fingerprint

# Prompt tokens in a step. Running streams pause while they are computed, and a GPU gets through more.
PREFILL_BUDGET = {"cpu": 128, "mps": 512, "cuda": 4096}
# A step of this many rows is bound by arithmetic, no longer by memory, so it has none spare for guesses.
FULL_BATCH = {"cpu": 16, "mps": 32, "cuda": 128}


@dataclass(frozen=True)
class Base:
    decoder: Decoder
    scheduler: Scheduler
    speculator: Speculator | None
    disk: tuple[BlockFiles, BlockBytes] | None
    context_length: int
    fingerprint: str
    warnings: list[str]

    def start_engine(self) -> Engine:
        return Engine(self.decoder, self.scheduler, self.speculator, self.disk)


def load_base(config: GeneratorConfig, folder: Path, threads: int, draft_folder: Path | None = None) -> Base:
    device = pick_device(config)
    kernels = pick_kernels(device, pick_dtype(config, device), threads, config.quantization == "int8")
    decoder = load_decoder(folder, kernels)
    small = _load_draft(draft_folder, folder, kernels) if draft_folder else None
    decoders = [decoder, small] if small else [decoder]

    token_values = sum(each.kv_values_per_token for each in decoders)
    blocks = int(config.kv_cache_gb * 2**30) // (token_values * kernels.dtype.itemsize * kernels.block_size)
    context_length, warnings = _context_length(config, decoder.positions, blocks * kernels.block_size)
    # Past its last position a native draft only guesses worse, but a driven one may have no embedding.
    if isinstance(small, DrivenDecoder) and small.positions < context_length:
        raise LoadError(
            f"The draft model has {small.positions} positions. Set `context_length` to no more than that."
        )
    for each in decoders:
        each.allocate(context_length, blocks)
        each.forward([0], [Span(0, 1, [0])], [0])  # compiles the kernels before any request waits for them
    scheduler = Scheduler(BlockPool(blocks), kernels.block_size, PREFILL_BUDGET[device.type])

    speculator = None
    if config.speculation:
        drafter: Drafter = Lookup()
        if small:
            cost = small.weights / decoder.weights
            drafter = DraftModel(small, cost, decoder.vocab_size, scheduler.prefill_budget)
        speculator = Speculator(
            drafter, scheduler, config.speculation.max_draft_tokens, FULL_BATCH[device.type]
        )

    disk = _disk(config.disk_cache, decoder) if config.disk_cache else None
    settings = filter(None, [dtype_name(kernels.dtype), config.quantization])
    identity = fingerprint([folder / "config.json", *weight_files(folder)], *settings)
    return Base(decoder, scheduler, speculator, disk, context_length, identity, warnings)


def load_decoder(folder: Path, kernels: Kernels) -> Decoder:
    config = read_config(folder)
    if is_llama_shaped(config):
        return NativeDecoder(config, Tensors(weight_files(folder)), kernels)
    return DrivenDecoder(config, folder, kernels)


def _context_length(config: GeneratorConfig, longest: int, capacity: int) -> tuple[int, list[str]]:
    """No request may be larger than the KV pool, or it would be preempted for ever."""
    length = config.context_length or min(longest, capacity)
    too_small = f"`kv_cache_gb: {config.kv_cache_gb}` holds {capacity} tokens of this model"
    if length > longest:
        raise LoadError(f"`context_length: {length}` is more than this model's {longest} positions.")
    if not 0 < length <= capacity:
        raise LoadError(f"{too_small}, too few for a context of {length or longest}.")
    shortened = config.context_length is None and capacity < longest
    return length, [f"{too_small}, so its context is that and not {longest}."] if shortened else []


def _disk(config: DiskCacheConfig, decoder: Decoder) -> tuple[BlockFiles, BlockBytes]:
    """A draft model's KV is not kept: it reads a prompt for itself, and only if guesses will pay for that."""
    folder, memory = Path(config.path).expanduser().absolute(), BlockBytes(decoder)
    return BlockFiles(folder, int(config.max_gb * 2**30), memory.layout, memory.size), memory


def _load_draft(draft_folder: Path, folder: Path, kernels: Kernels) -> Decoder:
    draft = load_decoder(draft_folder, kernels)
    ours, theirs = (
        AutoTokenizer.from_pretrained(path, trust_remote_code=False).get_vocab()
        for path in (folder, draft_folder)
    )
    if ours != theirs:
        raise LoadError(
            f"The draft model in {draft_folder} has another vocabulary than the model it drafts for."
        )
    return draft
