"""The typed config: what goes under `args` in a Serve config file."""

import difflib
import graphlib
from collections import Counter
from collections.abc import Iterable
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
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

# Names travel in URLs, headers and Ray's actor names.
NAME_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9._-]{0,127}$"
Name = Annotated[str, StringConstraints(pattern=NAME_PATTERN)]
Source = Annotated[str, StringConstraints(min_length=1)]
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


class BackendConfig(Section):
    source: Source
    revision: str | None = None
    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"
    dtype: Literal["auto", "float32", "float16", "bfloat16"] = "auto"
    threads: PositiveInt | None = None
    trust_remote_code: bool = False
    queue: bool = True
    max_queue_wait_s: NonNegativeFloat = 30
    cold_start_timeout_s: NonNegativeFloat = 300

    @property
    def sources(self) -> dict[str, str]:
        """Every folder or hub id that the model needs, by the path of its key."""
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
    sampling: SamplingConfig = SamplingConfig()
    thinking_sampling: SamplingConfig = SamplingConfig()

    @field_validator("speculation", mode="before")
    @classmethod
    def _on_or_off(cls, value: Any) -> Any:
        return {True: {}, False: None}[value] if isinstance(value, bool) else value

    @property
    def draft_model(self) -> str | None:
        return self.speculation.draft_model if self.speculation else None

    @property
    def sources(self) -> dict[str, str]:
        draft = {"speculation.draft_model": self.draft_model} if self.draft_model else {}
        adapters = {f"adapters.{name}": adapter.source for name, adapter in self.adapters.items()}
        return super().sources | draft | adapters


class EmbedderConfig(BackendConfig):
    kind: Literal["embedder"] = "embedder"
    max_inputs: PositiveInt = 2048
    max_length: PositiveInt | None = None
    truncate: bool = False


class RouterConfig(BackendConfig):
    kind: Literal["router"] = "router"
    examples: str | None = None
    routes: dict[str, Name] = {}
    default: Name | None = None
    min_confidence: Annotated[float, Field(ge=0, le=1)] = 0.5
    runtime: Literal["auto", "eager", "onnx"] = "auto"
    buckets: Annotated[list[PositiveInt], Field(min_length=1)] = [16, 32, 64, 128, 256]

    @model_validator(mode="after")
    def _routes_need_a_default(self) -> Self:
        if self.routes and self.default is None:
            raise ValueError("'routes' needs a 'default': the model for any other label")
        return self

    @property
    def targets(self) -> set[str]:
        return set() if self.default is None else {self.default, *self.routes.values()}


ModelConfig = GeneratorConfig | EmbedderConfig | RouterConfig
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
    def references(self) -> list[tuple[str, str]]:
        """Each router or alias, with each name that it sends requests to."""
        routers = {name: m.targets for name, m in self.models.items() if isinstance(m, RouterConfig)}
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
        routers = {name: m.targets for name, m in self.models.items() if isinstance(m, RouterConfig)}
        kinds: dict[str, str] = {name: self.models[owner].kind for name, owner in self.owners.items()}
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
        for router, names in routers.items():
            for target in sorted(names):
                if kinds[target] != "generator" and not routers.get(target):
                    raise ValueError(f"'{router}' routes to '{target}', which cannot generate text")
        try:
            graphlib.TopologicalSorter(routers).prepare()
        except graphlib.CycleError as cycle:
            raise ValueError(f"routers form a cycle: {' → '.join(reversed(cycle.args[1]))}") from None
        return self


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
