"""Loading a base model, and sizing its KV cache, its context and its batches to fit the hardware."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from transformers import AutoTokenizer

from app.config import GeneratorConfig
from app.engine.core import EngineCore, EngineThread
from app.engine.kv_cache.disk import DiskStorage
from app.engine.kv_cache.manager import KVCacheManager
from app.engine.model_runner import LocalModelRunner, ModelRunner
from app.engine.pipeline.executor import StageExecutor, ThreadStageExecutor
from app.engine.pipeline.runner import PipelineModelRunner
from app.engine.scheduler import Scheduler
from app.engine.speculation import Drafter, ModelDrafter, NgramDrafter, Speculator
from app.errors import LoadError
from app.kernels import kernels_for
from app.kernels.interface import Kernels, Span
from app.models.checkpoint import attention_spec, checkpoint_fingerprint, read_config
from app.models.interface import Decoder
from app.models.registry import load_decoder
from app.models.transformers.model import TransformersModel
from app.quantization.gguf_index import widening_notes

# Prompt tokens in a batch. Running streams pause while they are computed, and a GPU gets through more.
PREFILL_BUDGET = {"cpu": 128, "mps": 512, "cuda": 4096}
# A batch of this many tokens is bound by compute and no longer by memory, so draft tokens would slow it.
FULL_BATCH = {"cpu": 16, "mps": 32, "cuda": 128}
DEFAULT_KV_CACHE_GB = 1.0  # where the replica has no share of a GPU to fill
WORKSPACE_FRACTION, MIN_WORKSPACE_GB = 0.1, 0.5  # of free GPU memory, kept for activations and CUDA graphs


@dataclass(frozen=True)
class LoadedBaseModel:
    """A base model that is ready to run, with the other parts of its engine core."""

    runner: ModelRunner
    scheduler: Scheduler
    speculator: Speculator | None
    context_length: int
    fingerprint: str
    warnings: list[str]
    disk: DiskStorage | None = None

    def start_engine(self) -> EngineThread:
        return EngineThread(EngineCore(self.runner, self.scheduler, self.speculator, self.disk))


def load_base_model(
    config: GeneratorConfig,
    folder: Path,
    threads: int,
    draft_folder: Path | None = None,
    executor: StageExecutor | None = None,
) -> LoadedBaseModel:
    """Load a base model and any draft model. Pipeline stages run on `executor`, or else in this process."""
    if config.pipeline_stages:
        executor = executor or ThreadStageExecutor(config, folder, threads)
        return _initialize(config, folder, PipelineModelRunner(config, folder, executor))
    kernels = kernels_for(config, threads, attention_spec(read_config(folder)))
    decoder = load_decoder(folder, kernels, config.quantization)
    draft = _load_draft_model(draft_folder, folder, kernels, config.quantization) if draft_folder else None
    base = _initialize(config, folder, LocalModelRunner(decoder), draft)
    # A draft model's KV is not saved: it prefills for itself, and only if its draft tokens will pay for that.
    disk = DiskStorage.from_config(config.disk_cache, decoder) if config.disk_cache else None
    return replace(base, disk=disk)


def kv_cache_gb(config: GeneratorConfig, available_bytes: int | None, num_gpus: int = 1) -> float:
    """Return the size of the KV cache: as configured, or else all that a GPU has room for."""
    if available_bytes is None:
        return config.kv_cache_gb or DEFAULT_KV_CACHE_GB
    free, min_workspace = available_bytes / 2**30, num_gpus * MIN_WORKSPACE_GB
    workspace = max(min_workspace, WORKSPACE_FRACTION * free)
    size = config.kv_cache_gb or free - workspace - config.adapter_cache_gb
    if not 0 < size <= free - min_workspace - config.adapter_cache_gb:
        asked = f"`kv_cache_gb: {config.kv_cache_gb}`" if config.kv_cache_gb else "a KV cache"
        raise LoadError(
            f"The weights leave {free:.1f} GB of this replica's share of its GPU: too little for {asked}, "
            f"`adapter_cache_gb: {config.adapter_cache_gb}` and activations. Lower those or raise `num_gpus`."
        )
    return size


def _fit_context(configured: int | None, max_len: int, gb: float, capacity: int) -> tuple[int, list[str]]:
    """Return the context length and any warning. A sequence that outgrew the KV cache would never finish."""
    length = configured or min(max_len, capacity)
    too_small = f"`kv_cache_gb: {gb:.3g}` holds {capacity} tokens of this model"
    if length > max_len:
        raise LoadError(f"`context_length: {length}` is more than this model's {max_len} positions.")
    if not 0 < length <= capacity:
        raise LoadError(f"{too_small}, too few for a context of {length or max_len}.")
    shortened = configured is None and capacity < max_len
    return length, [f"{too_small}, so its context is that and not {max_len}."] if shortened else []


def _initialize(
    config: GeneratorConfig, folder: Path, runner: ModelRunner, draft: Decoder | None = None
) -> LoadedBaseModel:
    """Allocate the KV cache, warm up the kernels, and build the scheduler and the speculator."""
    spec, runners = runner.spec, [runner, LocalModelRunner(draft)] if draft else [runner]
    block_bytes = spec.block_size * sum(each.spec.kv_bytes_per_token for each in runners)
    cache_gb = kv_cache_gb(config, spec.available_bytes, num_gpus=len(config.pipeline_stages) or 1)
    kv_cache = KVCacheManager(int(cache_gb * 2**30) // block_bytes, spec.block_size)
    capacity = kv_cache.num_blocks * spec.block_size
    context_length, warnings = _fit_context(config.context_length, spec.max_model_len, cache_gb, capacity)
    # Past its last position a native draft model only drafts worse, but any other may have no embedding.
    if isinstance(draft, TransformersModel) and draft.max_model_len < context_length:
        raise LoadError(
            f"The draft model has {draft.max_model_len} positions. Set `context_length` to no more than that."
        )
    for each in runners:
        warnings = list(dict.fromkeys(warnings + each.allocate_kv_cache(context_length, kv_cache.num_blocks)))
        each.execute_model([0], [Span(0, 1, [0])], [0]).result()  # compiles the kernels before any request

    slowest, limit = min(spec.devices, key=PREFILL_BUDGET.__getitem__), config.max_batch_tokens
    scheduler = Scheduler(kv_cache, limit or PREFILL_BUDGET[slowest], runner.max_in_flight, limit)
    speculator = None
    if config.speculation:
        drafter: Drafter = NgramDrafter()
        if draft:
            cost = draft.num_parameters / spec.num_parameters
            drafter = ModelDrafter(draft, cost, spec.vocab_size, scheduler.prefill_budget)
        full_batch = min(FULL_BATCH[slowest], scheduler.prefill_budget)
        speculator = Speculator(drafter, kv_cache, config.speculation.max_draft_tokens, full_batch)

    fingerprint = checkpoint_fingerprint(folder, spec.dtype, *config.rounding)
    warnings += widening_notes(folder)
    return LoadedBaseModel(runner, scheduler, speculator, context_length, fingerprint, warnings)


def _load_draft_model(
    folder: Path, target_folder: Path, kernels: Kernels, quantization: str | None
) -> Decoder:
    draft = load_decoder(folder, kernels, quantization)
    tokenizer = partial(AutoTokenizer.from_pretrained, trust_remote_code=False)
    if tokenizer(target_folder).get_vocab() != tokenizer(folder).get_vocab():
        raise LoadError(f"The draft model in {folder} has another vocabulary than the model it drafts for.")
    return draft
