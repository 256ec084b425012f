"""From a config and its folders to decoders, a KV pool and a scheduler that fit each other."""

from dataclasses import dataclass, replace
from pathlib import Path

from transformers import AutoTokenizer

from app.config import GeneratorConfig
from app.engine.core import Engine
from app.engine.kv_cache.block_pool import BlockPool
from app.engine.kv_cache.disk import Disk
from app.engine.kv_cache.sizing import fitting_context, kv_cache_gb
from app.engine.model_runner import Runner, Whole
from app.engine.pipeline.hosts import Hosts, Threads
from app.engine.pipeline.runner import Pipeline
from app.engine.scheduler import Scheduler
from app.engine.speculation import Drafter, DraftModel, Lookup, Speculator
from app.errors import LoadError
from app.kernels import kernels_for
from app.kernels.interface import Kernels, Span
from app.models.checkpoint import (
    Tensors,
    attention_shape,
    checkpoint_fingerprint,
    read_config,
    weight_files,
)
from app.models.interface import Decoder
from app.models.llama import NativeDecoder, is_llama_shaped
from app.models.transformers.model import DrivenDecoder

# Prompt tokens in a step. Running streams pause while they are computed, and a GPU gets through more.
PREFILL_BUDGET = {"cpu": 128, "mps": 512, "cuda": 4096}
# A step of this many rows is bound by arithmetic, no longer by memory, so it has none spare for guesses.
FULL_BATCH = {"cpu": 16, "mps": 32, "cuda": 128}


@dataclass(frozen=True)
class Base:
    runner: Runner
    scheduler: Scheduler
    speculator: Speculator | None
    context_length: int
    fingerprint: str
    warnings: list[str]
    disk: Disk | None = None

    def start_engine(self) -> Engine:
        return Engine(self.runner, self.scheduler, self.speculator, self.disk)


def load_base(
    config: GeneratorConfig,
    folder: Path,
    threads: int,
    draft_folder: Path | None = None,
    hosts: Hosts | None = None,
) -> Base:
    """The stages of a split model run on `hosts`, or else in this process."""
    if config.pipeline_stages:
        return _assemble(config, folder, Pipeline(config, folder, hosts or Threads(config, folder, threads)))
    kernels = kernels_for(config, threads, attention_shape(read_config(folder)))
    decoder = load_decoder(folder, kernels)
    small = _load_draft(draft_folder, folder, kernels) if draft_folder else None
    base = _assemble(config, folder, Whole(decoder), small)
    # A draft model's KV is not kept: it reads a prompt for itself, and only if guesses will pay for that.
    return replace(base, disk=Disk.of(config.disk_cache, decoder)) if config.disk_cache else base


def load_decoder(folder: Path, kernels: Kernels) -> Decoder:
    config = read_config(folder)
    if is_llama_shaped(config):
        return NativeDecoder(config, Tensors(weight_files(folder)), kernels)
    return DrivenDecoder(config, folder, kernels)


def _assemble(config: GeneratorConfig, folder: Path, runner: Runner, small: Decoder | None = None) -> Base:
    model, runners = runner.traits, [runner, Whole(small)] if small else [runner]
    block_bytes = model.block_size * sum(each.traits.kv_bytes_per_token for each in runners)
    pool_gb = kv_cache_gb(config, model.spare_bytes, runner.depth)
    blocks = int(pool_gb * 2**30) // block_bytes
    context_length, warnings = fitting_context(config, model.positions, pool_gb, blocks * model.block_size)
    # Past its last position a native draft only guesses worse, but a driven one may have no embedding.
    if isinstance(small, DrivenDecoder) and small.positions < context_length:
        raise LoadError(
            f"The draft model has {small.positions} positions. Set `context_length` to no more than that."
        )
    for each in runners:
        warnings = list(dict.fromkeys(warnings + each.allocate(context_length, blocks)))
        each.start([0], [Span(0, 1, [0])], [0]).result()  # compiles the kernels before a request needs them

    slowest = min(model.devices, key=PREFILL_BUDGET.__getitem__)
    scheduler = Scheduler(BlockPool(blocks), model.block_size, PREFILL_BUDGET[slowest], runner.depth)
    speculator = None
    if config.speculation:
        drafter: Drafter = Lookup()
        if small:
            cost = small.weights / model.weights
            drafter = DraftModel(small, cost, model.vocab_size, scheduler.prefill_budget)
        speculator = Speculator(drafter, scheduler, config.speculation.max_draft_tokens, FULL_BATCH[slowest])

    identity = checkpoint_fingerprint(folder, *filter(None, [model.dtype, config.quantization]))
    return Base(runner, scheduler, speculator, context_length, identity, warnings)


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
