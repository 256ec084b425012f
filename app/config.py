"""The typed config: what goes under `args` in a Serve config file."""

import difflib
import graphlib
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    StringConstraints,
    ValidationError,
    field_validator,
    model_validator,
)
from pydantic_core import ErrorDetails

from app.errors import ConfigError

INGRESS = "ingress"
REGISTRY = "registry"
MAX_STAGES = 64

# Names travel in URLs, headers and Ray's actor names.
NAME_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9._-]{0,127}$"
Name = Annotated[str, StringConstraints(pattern=NAME_PATTERN)]
Source = Annotated[str, StringConstraints(min_length=1)]
Device = Literal["auto", "cpu", "cuda", "mps"]
Dtype = Literal["auto", "float32", "float16", "bfloat16"]
SystemPrompt = Annotated[str, StringConstraints(max_length=2**16)]


def _some_traffic(weights: dict[str, float]) -> dict[str, float]:
    if not any(weights.values()):
        raise ValueError("an alias needs a target whose weight is above 0")
    return weights


Weights = Annotated[
    dict[Name, Annotated[float, Field(ge=0, le=1e9)]], Field(max_length=64), AfterValidator(_some_traffic)
]


def nearest(word: str, choices: Iterable[str]) -> str:
    """The choice that `word` is most likely a misspelling of."""
    return difflib.get_close_matches(word, list(choices), n=1, cutoff=0)[0]


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, data: Any) -> Any:
        if isinstance(data, dict):
            problems = [
                f"unknown key '{key}' (did you mean '{nearest(str(key), cls.model_fields)}'?)"
                for key in data
                if key not in cls.model_fields
            ]
            if problems:
                raise ValueError("; ".join(problems))
        return data


class QueueConfig(Section):
    queue: bool = True
    max_queue_wait_s: NonNegativeFloat = 30
    cold_start_timeout_s: NonNegativeFloat = 300

    @property
    def sources(self) -> dict[str, str]:
        """Every folder or hub id that the model needs, by the path of its key."""
        return {}

    @property
    def role(self) -> str:
        """Its kind, as far as a request can tell."""
        kind: str = self.model_dump(include={"kind"})["kind"]
        return "generator" if kind == "remote" else kind


class BackendConfig(QueueConfig):
    source: Source
    revision: str | None = None
    device: Device = "auto"
    dtype: Dtype = "auto"
    threads: PositiveInt | None = None
    trust_remote_code: bool = False

    @property
    def sources(self) -> dict[str, str]:
        return {"source": self.source}


class SpeculationConfig(Section):
    draft_model: Source | None = None  # None: look guesses up in the sequence itself
    max_draft_tokens: Annotated[int, Field(ge=1, le=15)] = 7


class SamplingConfig(Section):
    """Defaults, for what a request leaves unsaid."""

    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_k: Annotated[int, Field(ge=0)] | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    presence_penalty: Annotated[float, Field(ge=-2, le=2)] | None = None
    frequency_penalty: Annotated[float, Field(ge=-2, le=2)] | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None

    @property
    def given(self) -> dict[str, Any]:
        return self.model_dump(exclude_none=True)


class DiskCacheConfig(Section):
    path: Source
    max_gb: PositiveFloat = 10


class AdapterConfig(Section):
    source: Source
    system_prompt: SystemPrompt | None = None
    max_concurrent_requests: PositiveInt | None = None


def _a_source_will_do(value: Any) -> Any:
    return value if isinstance(value, dict | AdapterConfig) else {"source": value}


def name_layers(layers: range) -> str:
    return f"{layers[0]}-{layers[-1]}" if len(layers) > 1 else str(layers[0])


class StageConfig(Section):
    """One part of a split model. Where `device`, `dtype` or `threads` is not given, it is the model's."""

    layers: Annotated[list[NonNegativeInt], Field(min_length=2, max_length=2)] | None = None  # first, last
    device: Device | None = None
    dtype: Dtype | None = None
    threads: PositiveInt | None = None
    num_cpus: PositiveFloat = 0.25
    num_gpus: NonNegativeFloat | None = None  # None: one if its device is `cuda`
    resources: dict[str, PositiveFloat] = {}

    @property
    def span(self) -> range | None:
        return range(self.layers[0], self.layers[1] + 1) if self.layers else None


def _a_count_will_do(value: Any) -> Any:
    if type(value) is int and not 1 <= value <= MAX_STAGES:
        raise ValueError(f"a count of stages must be from 1 to {MAX_STAGES}, not {value}")
    return [{}] * value if type(value) is int else value


def _cover_each_layer_once(stages: list[StageConfig]) -> list[StageConfig]:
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
    BeforeValidator(_a_count_will_do),
    AfterValidator(_cover_each_layer_once),
]


class GeneratorConfig(BackendConfig):
    kind: Literal["generator"] = "generator"
    adapters: dict[Name, Annotated[AdapterConfig, BeforeValidator(_a_source_will_do)]] = {}
    adapter_dir: Source | None = None
    adapter_roots: list[Source] = []  # further folders that the load route may read
    adapter_cache_gb: PositiveFloat = 2.0
    preload: bool | list[Name] = False
    context_length: PositiveInt | None = None
    max_tokens: PositiveInt = 4096
    kv_cache_gb: PositiveFloat = 1.0
    disk_cache: DiskCacheConfig | None = None
    quantization: Literal["int8"] | None = None
    speculation: SpeculationConfig | None = None
    pipeline_stages: Stages = []
    sampling: SamplingConfig = SamplingConfig()
    thinking_sampling: SamplingConfig = SamplingConfig()

    @field_validator("speculation", mode="before")
    @classmethod
    def _on_or_off(cls, value: Any) -> Any:
        return {True: {}, False: None}[value] if isinstance(value, bool) else value

    @model_validator(mode="after")
    def _check_what_stages_can_do(self) -> Self:
        for key, used in {"disk_cache": self.disk_cache, "speculation.draft_model": self.draft_model}.items():
            if used and self.pipeline_stages:
                raise ValueError(f"'pipeline_stages' cannot be combined with '{key}'")
        return self

    def on_stage(self, index: int) -> Self:
        own = self.pipeline_stages[index].model_dump(
            include={"device", "dtype", "threads"}, exclude_none=True
        )
        return self.model_copy(update=own)

    @property
    def draft_model(self) -> str | None:
        return self.speculation.draft_model if self.speculation else None

    @property
    def sources(self) -> dict[str, str]:
        draft = {"speculation.draft_model": self.draft_model} if self.draft_model else {}
        adapters = {f"adapters.{name}": adapter.source for name, adapter in self.adapters.items()}
        return super().sources | draft | adapters


class CustomModuleConfig(BackendConfig):
    """The user's own torch module. `source` then gives only the tokenizer."""

    factory: Annotated[str, StringConstraints(pattern=r"^[\w.]+:[\w.]+$")] | None = None
    factory_args: dict[str, Any] = {}
    checkpoint: Source | None = None
    checkpoint_prefix: str | None = None
    missing_keys: list[str] = []  # that the checkpoint may lack; `*` is a wildcard
    unexpected_keys: list[str] = []

    @model_validator(mode="after")
    def _each_key_needs_the_one_before(self) -> Self:
        needs = {"factory_args": "factory", "checkpoint": "factory"}
        needs |= dict.fromkeys(["checkpoint_prefix", "missing_keys", "unexpected_keys"], "checkpoint")
        for key, needed in needs.items():
            if getattr(self, key) and not getattr(self, needed):
                raise ValueError(f"'{key}' needs a '{needed}'")
        return self


class InputLimits(Section):
    max_inputs: PositiveInt = 2048
    max_length: PositiveInt | None = None
    truncate: bool = False


class EmbedderConfig(CustomModuleConfig, InputLimits):
    kind: Literal["embedder"] = "embedder"


class RerankerConfig(BackendConfig, InputLimits):
    kind: Literal["reranker"] = "reranker"


class RouteParams(SamplingConfig):
    """What a route sets, where the request does not."""

    max_tokens: PositiveInt | None = None
    enable_thinking: bool | None = None
    thinking_token_budget: NonNegativeInt | None = None
    chat_template_kwargs: dict[str, Any] = {}


class RouteConfig(Section):
    model: Name
    params: RouteParams = RouteParams()
    fallbacks: Annotated[list[Name], Field(max_length=8)] = []  # in turn, while one is overloaded or down

    @property
    def models(self) -> list[str]:
        return [self.model, *self.fallbacks]


def _a_name_will_do(value: Any) -> Any:
    return value if isinstance(value, dict | RouteConfig) else {"model": value}


Route = Annotated[RouteConfig, BeforeValidator(_a_name_will_do)]


class Routing(Section):
    """The part of a router that can change while it runs."""

    routes: dict[str, Route] = {}
    default: Route | None = None
    min_confidence: Annotated[float, Field(ge=0, le=1)] | None = None  # None: as calibrated, or else 0.5

    @model_validator(mode="after")
    def _routes_need_a_default(self) -> Self:
        if self.routes and self.default is None:
            raise ValueError("'routes' needs a 'default': the model for any other label")
        return self

    @property
    def targets(self) -> set[str]:
        return {name for route in (self.default, *self.routes.values()) if route for name in route.models}


class RouterConfig(CustomModuleConfig, Routing):
    kind: Literal["router"] = "router"
    examples: str | None = None
    labels: list[str] = []  # of a factory's logits
    features: NonNegativeInt = 0  # how many a factory's module takes
    runtime: Literal["auto", "eager", "onnx", "compiled"] = "auto"
    buckets: Annotated[list[PositiveInt], Field(min_length=1)] = [16, 32, 64, 128, 256]

    @model_validator(mode="after")
    def _check_the_model(self) -> Self:
        if self.runtime == "onnx" and (
            self.device in ("cuda", "mps") or self.dtype not in ("auto", "float32")
        ):
            raise ValueError("`runtime: onnx` needs `device: cpu` and float32")
        if self.runtime == "compiled" and self.device in ("cpu", "mps"):
            raise ValueError("`runtime: compiled` needs `device: cuda`")
        if bool(self.factory) != bool(self.labels) or (self.features and not self.factory):
            raise ValueError("'factory' needs 'labels', and only a factory takes 'labels' or 'features'")
        if self.factory and self.examples:
            raise ValueError("'examples' cannot train a factory's module")
        return self


class RemoteConfig(QueueConfig):
    kind: Literal["remote"] = "remote"
    base_url: Annotated[str, StringConstraints(pattern=r"^https?://[^\s@?#]+$")]
    model: Source
    api_key_env: Source | None = None  # the name of a variable that holds its key
    dialect: Literal["vllm", "openai"] = "vllm"  # how it is told to think, and for how long
    timeout_s: PositiveFloat = 120  # of silence

    @property
    def source(self) -> str:
        return self.base_url


ModelConfig = GeneratorConfig | EmbedderConfig | RerankerConfig | RouterConfig | RemoteConfig
KINDS = [model.model_fields["kind"].default for model in get_args(ModelConfig)]


class Config(Section):
    models: Annotated[dict[Name, Annotated[ModelConfig, Field(discriminator="kind")]], Field(min_length=1)]
    aliases: dict[Name, Weights] = {}
    state_dir: Source | None = None
    max_request_mib: PositiveFloat = 64

    @property
    def generators(self) -> dict[str, GeneratorConfig]:
        return {name: model for name, model in self.models.items() if isinstance(model, GeneratorConfig)}

    @property
    def routers(self) -> dict[str, RouterConfig]:
        return {name: model for name, model in self.models.items() if isinstance(model, RouterConfig)}

    @property
    def references(self) -> list[tuple[str, str]]:
        """Each router or alias, with each name that it sends requests to."""
        routers = {name: router.targets for name, router in self.routers.items()}
        return [(user, name) for user, names in (routers | self.aliases).items() for name in sorted(names)]

    @property
    def owners(self) -> dict[str, str]:
        """Every model and adapter that the config names, with the deployment that serves it."""
        return dict(self._names())

    def _names(self) -> Iterable[tuple[str, str]]:
        for name, model in self.models.items():
            yield name, name
            if isinstance(model, GeneratorConfig):
                yield from ((adapter, name) for adapter in model.adapters)

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        for name, uses in Counter([*(name for name, _ in self._names()), *self.aliases]).items():
            if name in (INGRESS, REGISTRY):
                raise ValueError(f"the name '{name}' is reserved")
            if uses > 1:
                raise ValueError(
                    f"the name '{name}' is used twice; models, adapters and aliases share one namespace"
                )
        return self

    @model_validator(mode="after")
    def _check_routes(self) -> Self:
        routers = {name: router.targets for name, router in self.routers.items()}
        kinds: dict[str, str] = {name: self.models[owner].role for name, owner in self.owners.items()}
        for user, target in self.references:
            if target not in kinds and target not in self.aliases:
                if not any(generator.adapter_dir for generator in self.generators.values()):
                    hint = nearest(target, kinds)
                    raise ValueError(
                        f"'{user}' routes to '{target}', which is no model (did you mean '{hint}'?)"
                    )
                kinds[target] = "generator"  # it may turn up in a folder
        for alias, targets in self.aliases.items():
            [kinds[alias], *others] = {"router" if name in self.aliases else kinds[name] for name in targets}
            if others or kinds[alias] == "router":
                raise ValueError(f"the targets of '{alias}' must be of one kind, and no routers or aliases")
        check_routers(routers, kinds)
        return self


def check_routers(routers: Mapping[str, set[str]], roles: Mapping[str, str]) -> None:
    """Raise a ValueError unless every route ends at a model that generates."""
    for router, targets in routers.items():
        for target in sorted(targets):
            if roles[target] != "generator" and not routers.get(target):
                raise ValueError(f"'{router}' routes to '{target}', which cannot generate text")
    try:
        graphlib.TopologicalSorter(routers).prepare()
    except graphlib.CycleError as cycle:
        raise ValueError(f"routers form a cycle: {' → '.join(reversed(cycle.args[1]))}") from None


def parse_config(args: Any) -> Config:
    """Validate `args`, or raise a ConfigError with a line for each problem."""
    try:
        return Config.model_validate(args)
    except ValidationError as error:
        raise ConfigError("\n".join(map(_describe, error.errors()))) from None


def _describe(problem: ErrorDetails) -> str:
    path = [str(part) for part in problem["loc"]]
    if len(path) > 2 and path[2] in KINDS:
        del path[2]  # pydantic names the union's member, which is no key of the file
    message = problem["msg"].removeprefix("Value error, ")
    if problem["type"].startswith("union_tag"):
        message = f"'kind' must be one of {', '.join(KINDS)}"
    elif problem["type"] not in ("value_error", "missing"):
        message += f", not {problem['input']!r}"
    return f"{'.'.join(['args', *path])}: {message}"
