"""Loading a base model, and sizing its KV cache, its context and its batches to fit the hardware."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from transformers import AutoTokenizer

from app import sources
from app.config import GeneratorConfig, SpeculationConfig
from app.engine.core import EngineCore
from app.engine.engine_thread import EngineThread
from app.engine.images.encoder import ImageEncoder
from app.engine.kv_cache.disk import DiskStorage
from app.engine.kv_cache.sizing import kv_cache_gb, plan_cache
from app.engine.model_runner import DecoderSpec, LocalModelRunner, ModelRunner, checkpoint_kernels
from app.engine.pipeline.executor import StageExecutor, ThreadStageExecutor
from app.engine.pipeline.runner import PipelineModelRunner
from app.engine.scheduler import Scheduler
from app.engine.speculation.draft_model import NUM_DRAFT_STATES, ModelDrafter
from app.engine.speculation.drafter import Drafter, NgramDrafter
from app.engine.speculation.mtp import MtpDrafter
from app.engine.speculation.speculator import Speculator
from app.engine.steering import load_directions
from app.errors import LoadError
from app.kernels.interface import NO_STATE, Kernels, Span
from app.models.checkpoint import checkpoint_fingerprint, vision_config
from app.models.interface import Decoder, LoadOptions, ModelInput
from app.models.native import NativeDecoder
from app.models.registry import load_decoder
from app.models.vision_families import max_bidirectional_tokens
from app.quantization.gguf_index import widening_notes
from app.sources.model_config import TOWER_WARNING
from app.sources.steering_files import Direction

# These enter fingerprints. Change one when the kernels round differently, so that cached KV blocks miss.
_ARITHMETIC_VERSIONS = {"exact": "exact 2", "fast": "fast 2"}
# The most prompt tokens in a batch. Running streams wait while they are computed, so a CPU takes fewer.
PREFILL_BUDGET = {"cpu": 128, "mps": 512, "cuda": 4096}
# A batch of this many tokens is bound by compute and no longer by memory, so draft tokens would slow it.
FULL_BATCH = {"cpu": 16, "mps": 32, "cuda": 128}
WARM_UP_TOKENS = (48, 272)  # on a GPU, prompts of these lengths take other kernels than one token does


@dataclass(frozen=True)
class LoadedBaseModel:
    """A base model that is ready to run, with the other parts of its engine core."""

    runner: ModelRunner
    scheduler: Scheduler
    speculator: Speculator | None
    context_length: int
    fingerprint: str
    warnings: list[str]
    directions: dict[str, str]  # see `ServedModel.directions`
    disk: DiskStorage | None = None

    def start_engine(
        self,
        after_step: Callable[[], None] = lambda: None,
        power_percent: int = 100,
        image_encoder: ImageEncoder | None = None,
    ) -> EngineThread:
        core = EngineCore(self.runner, self.scheduler, self.speculator, self.disk, image_encoder)
        return EngineThread(core, after_step, power_percent)


def load_base_model(
    config: GeneratorConfig,
    folder: Path,
    threads: int,
    draft_folder: Path | None = None,
    executor: StageExecutor | None = None,
) -> LoadedBaseModel:
    """Load a base model and any draft model. Pipeline stages run on `executor`, or else in this process."""
    directions = load_directions(config, folder)  # first, as the weights take long
    if config.pipeline_stages:
        executor = executor or ThreadStageExecutor(config, folder, threads)
        return _initialize(config, folder, PipelineModelRunner(config, folder, executor), directions)
    kernels = checkpoint_kernels(config, folder, threads)
    options = LoadOptions.from_config(config)
    decoder = load_decoder(folder, kernels, options._replace(mtp=_mtp_source(config.mtp, folder)))
    draft = _load_draft_model(draft_folder, folder, kernels, options) if draft_folder else None
    mtp = MtpDrafter(decoder, decoder.mtp) if isinstance(decoder, NativeDecoder) and decoder.mtp else None
    base = _initialize(config, folder, LocalModelRunner(decoder), directions, draft, mtp)
    base.warnings.extend(_expert_warnings(decoder, options))
    # A draft model's KV is not saved: it prefills for itself, and only if its draft tokens will pay for that.
    disk = DiskStorage.from_config(config.disk_cache, decoder) if config.disk_cache else None
    return replace(base, disk=disk)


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
    config: GeneratorConfig,
    folder: Path,
    runner: ModelRunner,
    directions: dict[str, Direction],
    draft: Decoder | None = None,
    mtp: MtpDrafter | None = None,
) -> LoadedBaseModel:
    """Allocate the KV cache, warm up the kernels, and build the scheduler and the speculator."""
    spec, draft_runner = runner.spec, draft and LocalModelRunner(draft)
    slowest, limit = min(spec.devices, key=PREFILL_BUDGET.__getitem__), config.max_batch_tokens
    budget = limit or PREFILL_BUDGET[slowest]
    draft_bytes = draft_runner.spec.kv_bytes_per_token if draft_runner else 0
    max_len = config.context_length or spec.max_model_len
    cache_gb = kv_cache_gb(config, spec, max_len * (spec.kv_bytes_per_token + draft_bytes))
    max_chunk = max(budget, max_bidirectional_tokens(vision_config(folder)))
    kv_cache, num_window_blocks, num_states, notes = plan_cache(
        spec, cache_gb, draft_bytes, max_chunk, runner.max_in_flight, max_len
    )
    capacity = kv_cache.num_blocks * spec.block_size
    context_length, warnings = _fit_context(config.context_length, spec.max_model_len, cache_gb, capacity)
    # A native draft model can run past its own context length. Another may lack position embeddings there.
    if draft and not isinstance(draft, NativeDecoder) and draft.max_model_len < context_length:
        raise LoadError(
            f"The draft model has {draft.max_model_len} positions. Set `context_length` to no more than that."
        )
    if directions:
        runner.add_steering(list(directions.values()))
    pool_sizes = kv_cache.num_blocks, num_window_blocks, num_states
    warnings += [*notes, *_warm_up(runner, context_length, *pool_sizes, num_directions=len(directions))]
    if draft_runner:
        warnings += _warm_up(draft_runner, context_length, kv_cache.num_blocks, 0, NUM_DRAFT_STATES)

    scheduler = Scheduler(kv_cache, budget, runner.max_in_flight, limit)
    speculator = None
    if (speculation := config.speculation or _default_speculation(config, spec)).max_draft_tokens:
        drafter: Drafter = mtp or NgramDrafter()
        if draft:
            cost = draft.num_parameters / spec.num_parameters
            drafter = ModelDrafter(draft, cost, spec.vocab_size, scheduler.prefill_budget)
        full_batch = min(FULL_BATCH[slowest], scheduler.prefill_budget)
        speculator = Speculator(drafter, kv_cache, speculation.max_draft_tokens, full_batch)

    fingerprint = checkpoint_fingerprint(
        folder, spec.dtype, spec.kv_dtype, _ARITHMETIC_VERSIONS[config.arithmetic], config.quantization
    )
    warnings += [path.read_text() for path in folder.glob(TOWER_WARNING)]
    warnings = list(dict.fromkeys(warnings + widening_notes(folder)))
    digests = {name: direction.digest for name, direction in directions.items()}
    return LoadedBaseModel(runner, scheduler, speculator, context_length, fingerprint, warnings, digests)


def _default_speculation(config: GeneratorConfig, spec: DecoderSpec) -> SpeculationConfig:
    """Turn prompt lookup on where it was measured to cost under 2% on text that copies nothing."""
    is_cheap = spec.runtime == "numba" and not config.pipeline_stages
    return SpeculationConfig() if is_cheap else SpeculationConfig(max_draft_tokens=0)


def _warm_up(
    runner: ModelRunner, context_length: int, *pool_sizes: int, num_directions: int = 0
) -> list[str]:
    """Allocate the caches and run a few steps, which compiles the kernels. Return their warnings."""
    warnings, spec = runner.allocate_kv_cache(context_length, *pool_sizes), runner.spec

    def run(length: int, steering: list[float]) -> None:
        slots = [NO_STATE, *[0] * length] if spec.state_bytes else []
        span = Span(0, length, [0] * -(-length // spec.block_size), state_slots=slots, steering=steering)
        runner.execute_model(ModelInput([0] * length, [span], [0])).result()

    run(1, [])
    if num_directions:
        run(1, [0.0] * num_directions)
    for length in WARM_UP_TOKENS if "cuda" in spec.devices else ():
        run(min(length, context_length), [])
    return warnings


def _mtp_source(setting: bool | str, folder: Path) -> Path | None:
    """Return the folder or file that `speculation.mtp` refers to."""
    if isinstance(setting, bool):
        return folder if setting else None
    if not setting.endswith(".safetensors"):
        return sources.fetch(setting)
    if not (file := Path(setting).expanduser().absolute()).is_file():
        raise LoadError(f"There is no file {file}.")
    return file


def _expert_warnings(decoder: Decoder, options: LoadOptions) -> list[str]:
    if options.streams_experts and not decoder.modules.experts:
        return ["`expert_cache_gb` has no effect, because this is no native model with experts."]
    return []


def _load_draft_model(folder: Path, target_folder: Path, kernels: Kernels, options: LoadOptions) -> Decoder:
    draft = load_decoder(folder, kernels, options)
    tokenizer = partial(AutoTokenizer.from_pretrained, trust_remote_code=False)
    if tokenizer(target_folder).get_vocab() != tokenizer(folder).get_vocab():
        raise LoadError(f"The draft model in {folder} has another vocabulary than the model it drafts for.")
    return draft
