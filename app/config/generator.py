"""The configs of models that generate text: local generators with their adapters, and remote models."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    StringConstraints,
    model_validator,
)

from app.config.adapters import AdapterHostConfig, expand_source
from app.config.base import (
    BackendConfig,
    Device,
    Dtype,
    Name,
    QueueConfig,
    SamplingConfig,
    Section,
    Source,
    expand_switch,
    unversioned,
)
from app.config.capture import CaptureSwitch

MAX_STAGES = 64
PowerPercent = Annotated[int, Field(ge=1, le=100)]
# A name, an IPv4 address or an IPv6 address in brackets, and optionally a port.
HostName = Annotated[
    str, StringConstraints(to_lower=True, pattern=r"^([\w.-]+|\[[0-9a-fA-F:.]+\])(:\d{1,5})?$")
]
ToolFormat = Literal[
    "deepseek_dsml",
    "deepseek_v3",
    "gemma4",
    "glm",
    "granite3",
    "harmony",
    "hermes",
    "kimi_k2",
    "lfm2",
    "llama3",
    "minimax_m2",
    "mistral",
    "mistral_list",
    "qwen3_coder",
]


def name_layers(layers: range) -> str:
    """Format a range of layers as `first-last`, or as one number."""
    return f"{layers[0]}-{layers[-1]}" if len(layers) > 1 else str(layers[0])


class StageConfig(Section):
    """One stage of a pipeline-parallel model. `device`, `dtype` and `threads` default to the model's."""

    layers: Annotated[list[NonNegativeInt], Field(min_length=2, max_length=2)] | None = None  # first, last
    device: Device | None = None
    dtype: Dtype | None = None
    threads: PositiveInt | None = None
    num_cpus: PositiveFloat = 0.25
    num_gpus: NonNegativeFloat | None = None  # None: one if its device is `cuda`
    resources: dict[str, PositiveFloat] = {}

    @property
    def span(self) -> range | None:
        """The stage's layers as a range, or None if they are to be split automatically."""
        return range(self.layers[0], self.layers[1] + 1) if self.layers else None


def _expand_stage_count(value: Any) -> Any:
    """Accept a number of stages in place of a list."""
    if type(value) is int and not 1 <= value <= MAX_STAGES:
        raise ValueError(f"a count of stages must be from 1 to {MAX_STAGES}, not {value}")
    return [{}] * value if type(value) is int else value


def _check_stage_layers(stages: list[StageConfig]) -> list[StageConfig]:
    """Check that the stages cover the layers in order, with no gap or overlap."""
    spans = [stage.span for stage in stages if stage.span is not None]
    if 0 < len(spans) < len(stages):
        raise ValueError("give 'layers' for every stage, or for none")
    covered = 0
    for span in spans:
        if not span:
            raise ValueError(f"the layers [{span.start}, {span.stop - 1}] end before they begin")
        if gap := range(covered, span.start):
            raise ValueError(f"a gap at layers {name_layers(gap)}; stages go in order from layer 0")
        if overlap := range(span.start, min(covered, span.stop)):
            raise ValueError(f"an overlap at layers {name_layers(overlap)}")
        covered = span.stop
    return stages


Stages = Annotated[
    list[StageConfig],
    Field(max_length=MAX_STAGES),
    BeforeValidator(_expand_stage_count),
    AfterValidator(_check_stage_layers),
]


class SpeculationConfig(Section):
    """The settings of speculative decoding."""

    draft_model: Source | None = None  # None: draft by n-gram lookup in the sequence itself
    mtp: bool | Source = False  # draft with the model's multi-token-prediction layer, or with one from there
    max_draft_tokens: Annotated[int, Field(ge=0, le=15)] = 7  # 0 turns speculation off

    @model_validator(mode="after")
    def _check_one_drafter(self) -> Self:
        if self.mtp and self.draft_model:
            raise ValueError("give 'mtp' or 'draft_model', not both")
        return self


def _expand_speculation(value: Any) -> Any:
    return {"max_draft_tokens": 0} if value is False else expand_switch(value)


class DiskCacheConfig(Section):
    """The location and size of the prefix cache on disk."""

    path: Source
    max_gb: PositiveFloat = 10


class ImagesConfig(Section):
    """The limits on a generator's images, and the hosts that they may be fetched from."""

    max_per_request: NonNegativeInt = 64
    max_pixels: PositiveInt = 2**26  # of one file, before the model's processor resizes it
    allowed_hosts: list[HostName] = []


class SteeringConfig(Section):
    """A steering file of a generator, and the outputs that it is applied to if it is a flat matrix."""

    source: Source
    sites: Annotated[list[Literal["ffn", "attention"]], Field(min_length=1)] = ["ffn"]


class GeneratorConfig(AdapterHostConfig, BackendConfig):
    """A causal language model that we run ourselves, with its LoRA adapters."""

    kind: Literal["generator"] = "generator"
    steering: dict[Name, Annotated[SteeringConfig, BeforeValidator(expand_source)]] = {}
    images: ImagesConfig = ImagesConfig()
    context_length: PositiveInt | None = None
    max_tokens: PositiveInt = 4096
    kv_cache_gb: PositiveFloat | None = None  # None: sized for the device and the context
    kv_cache_dtype: Literal["auto", "float16", "int8"] = "auto"
    expert_cache_gb: PositiveFloat | None = None  # None: all experts are in memory
    max_batch_tokens: PositiveInt | None = None
    max_running_choices: PositiveInt = 8  # of one request, so that it cannot fill the batch
    logprobs_mode: Literal["raw_logprobs", "processed_logprobs"] = "raw_logprobs"
    power_percent: PowerPercent = 100  # the share of time that the engine may compute
    disk_cache: DiskCacheConfig | None = None
    runtime: Literal["auto", "torch", "triton"] = "auto"
    quantization: Literal["int8", "int4"] | None = None  # None: as the source has its weights
    # None: prompt lookup, where it costs next to nothing.
    speculation: Annotated[SpeculationConfig | None, BeforeValidator(_expand_speculation)] = None
    pipeline_stages: Stages = []
    tool_format: ToolFormat | None = None  # None: as the chat template writes calls
    sampling: SamplingConfig = SamplingConfig()
    thinking_sampling: SamplingConfig = SamplingConfig()
    capture: CaptureSwitch = None  # for its adapters too

    @model_validator(mode="after")
    def _check_pipeline_features(self) -> Self:
        features = {
            "disk_cache": self.disk_cache,
            "speculation.draft_model": self.draft_model,
            "speculation.mtp": self.mtp,
        }
        for key, used in features.items():
            if used and self.pipeline_stages:
                raise ValueError(f"'pipeline_stages' cannot be combined with '{key}'")
        return self

    def check_adapters_steering(self, own_name: str) -> None:
        for name, adapter in self.adapters.items():
            self.check_directions(own_name, name, adapter.steering)

    def check_directions(self, own_name: str, user: str, directions: Iterable[str]) -> None:
        """Raise a ValueError if an adapter or a router steers with a direction that this generator lacks."""
        for name in directions:
            if name not in self.steering:
                known = ", ".join(self.steering) or "none"
                raise ValueError(
                    f"'{user}' steers with '{name}', but the directions of '{own_name}' are: {known}"
                )

    def default_steering(self, target: str) -> dict[str, float]:
        """Return the scales that the config gives to every version of the adapter `target`, if it is one."""
        adapter = self.adapters.get(unversioned(target))
        return adapter.steering if adapter else {}

    def on_stage(self, index: int) -> Self:
        """Return this config with the device, dtype and threads of one pipeline stage."""
        overrides = self.pipeline_stages[index].model_dump(
            include={"device", "dtype", "threads"}, exclude_none=True
        )
        return self.model_copy(update=overrides)

    @property
    def draft_model(self) -> str | None:
        return self.speculation.draft_model if self.speculation else None

    @property
    def mtp(self) -> bool | str:
        return self.speculation.mtp if self.speculation else False

    @property
    def sources(self) -> dict[str, str]:
        draft = {"speculation.draft_model": self.draft_model} if self.draft_model else {}
        if isinstance(self.mtp, str) and not self.mtp.endswith(".safetensors"):
            draft["speculation.mtp"] = self.mtp
        return super().sources | draft | self.adapter_sources


class RemoteConfig(QueueConfig):
    """A model on another OpenAI-compatible server, to which requests are forwarded."""

    kind: Literal["remote"] = "remote"
    base_url: Annotated[str, StringConstraints(pattern=r"^https?://[^\s@?#]+$")]
    model: Source
    api_key_env: Source | None = None  # the environment variable that holds the API key
    dialect: Literal["vllm", "openai"] = "vllm"  # whose reasoning parameters the server takes
    timeout_s: PositiveFloat = 120  # the longest wait for more of a response
    capture: CaptureSwitch = None

    @property
    def source(self) -> str:
        return self.base_url
