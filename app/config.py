"""The typed config: what goes under `args` in a Serve config file."""

import difflib
import graphlib
from collections import Counter
from collections.abc import Iterable
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    BaseModel,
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
Name = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]*$", max_length=128)]
Source = Annotated[str, StringConstraints(min_length=1)]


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


class GeneratorConfig(BackendConfig):
    kind: Literal["generator"] = "generator"
    adapters: dict[Name, Source] = {}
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
        return (
            super().sources | draft | {f"adapters.{name}": source for name, source in self.adapters.items()}
        )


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
    max_request_mib: PositiveFloat = 64

    @property
    def owners(self) -> dict[str, str]:
        """Every name that clients can ask for, with the deployment that serves it."""
        return dict(self._names())

    def _names(self) -> Iterable[tuple[str, str]]:
        for name, model in self.models.items():
            yield name, name
            if isinstance(model, GeneratorConfig):
                yield from ((adapter, name) for adapter in model.adapters)

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        for name, uses in Counter(name for name, _ in self._names()).items():
            if name in (INGRESS, REGISTRY):
                raise ValueError(f"the name '{name}' is reserved")
            if uses > 1:
                raise ValueError(f"the name '{name}' is used twice; models and adapters share one namespace")
        return self

    @model_validator(mode="after")
    def _check_routes(self) -> Self:
        owners = self.owners
        routers = {name: m.targets for name, m in self.models.items() if isinstance(m, RouterConfig)}
        for router, targets in routers.items():
            for target in sorted(targets):
                if target not in owners:
                    hint = nearest(target, owners)
                    raise ValueError(
                        f"'{router}' routes to '{target}', which is no model (did you mean '{hint}'?)"
                    )
                if not isinstance(self.models[owners[target]], GeneratorConfig) and not routers.get(target):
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
