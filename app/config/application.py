"""The config of a whole application, and the checks that span its models."""

import re
from collections import Counter
from collections.abc import Iterable
from typing import Annotated, Any, Self, get_args

from pydantic import AfterValidator, BeforeValidator, Field, PositiveFloat, ValidationError, model_validator
from pydantic_core import ErrorDetails

from app.config.adapters import AdapterHostConfig
from app.config.base import (
    INGRESS,
    REGISTRY,
    Name,
    Section,
    Source,
    TargetName,
    expand_switch,
    nearest,
    unversioned,
)
from app.config.encoders import EmbedderConfig, RerankerConfig
from app.config.generator import GeneratorConfig, RemoteConfig
from app.config.router import RouterConfig, Routing, check_routers
from app.errors import ConfigError


def _check_any_weight(weights: dict[str, float]) -> dict[str, float]:
    if not any(weights.values()):
        raise ValueError("an alias needs a target whose weight is above 0")
    return weights


Weights = Annotated[
    dict[TargetName, Annotated[float, Field(ge=0, le=1e9)]],
    Field(max_length=64),
    AfterValidator(_check_any_weight),
]

_ORIGIN = re.compile(r"([a-z][a-z0-9+.-]*)://([a-z0-9_.-]+|\[[0-9a-f:]+\])(:[0-9]{1,5})?(?=[/?#]|\Z)")
_DEFAULT_PORTS = {"http": ":80", "https": ":443"}


def _check_origin(origin: str) -> str:
    """Require an origin as browsers write it. Origins are compared as text, so no other form would match."""
    if origin == "*":
        return origin
    if not (found := _ORIGIN.match(origin.lower())):
        raise ValueError(f"{origin!r} is neither '*' nor an origin such as 'https://example.com:8443'")
    scheme, host, port = found.groups("")
    if origin != (canonical := f"{scheme}://{host}{'' if port == _DEFAULT_PORTS.get(scheme) else port}"):
        raise ValueError(
            f"write {origin!r} as {canonical!r}: an origin is in lower case, "
            "with no path, trailing slash or default port"
        )
    return origin


def host_name(host: str) -> str:
    """Return the name or address in a `Host` header or a URL, in lower case and without a port."""
    host = host.strip().lower().rpartition("://")[2].partition("/")[0]
    if host.startswith("["):
        return host[1:].partition("]")[0]
    return (host.partition(":")[0] if host.count(":") == 1 else host).removesuffix(".")


ModelConfig = GeneratorConfig | EmbedderConfig | RerankerConfig | RouterConfig | RemoteConfig
LocalConfig = GeneratorConfig | EmbedderConfig | RerankerConfig | RouterConfig
KINDS = [model.model_fields["kind"].default for model in get_args(ModelConfig)]

MIXES_SPACES = "would split its requests among embedders whose vectors cannot be compared"
_VECTOR_SPACE_KEYS = {"source", "revision", "pooling", "factory", "factory_args", "checkpoint"}
_ANY, _ANY_ENCODER = "any", "an encoder's adapter"


class ResponseStoreConfig(Section):
    """How many of the Responses API's responses are kept in memory, and for how long."""

    max_mib: PositiveFloat = 256
    ttl_s: PositiveFloat = 3600


class Config(Section):
    """The config of one application: its models, aliases and server-wide settings."""

    models: Annotated[dict[Name, Annotated[ModelConfig, Field(discriminator="kind")]], Field(min_length=1)]
    aliases: dict[Name, Weights] = {}
    mixed_vector_aliases: list[Name] = []  # those that may split requests among different vector spaces
    state_dir: Source | None = None  # None: see `default_state_dir`
    model_roots: list[Source] = []  # more folders that models may be loaded from at run time
    allow_anonymous: bool = False  # lets a server that has no key listen beyond loopback
    grpc_port: Annotated[int, Field(ge=1, le=65535)] | None = None  # None: no gRPC
    max_request_mib: PositiveFloat = 64
    max_upload_mib: PositiveFloat = 4096  # of one pushed version or one file
    max_files_mib: PositiveFloat = 4096  # of all the files of one key
    share_prefix_cache: bool = False  # among team keys
    default_tokenizer: TargetName | None = None  # for the tokenizer's routes, if a request names no model
    cors_origins: list[Annotated[str, AfterValidator(_check_origin)]] = []
    allowed_hosts: list[Annotated[str, AfterValidator(host_name)]] = []  # empty: see `SiteMiddleware`
    strict_requests: bool = False
    store_completions: bool = True  # whether a chat completion's `store: true` is followed
    response_store: Annotated[ResponseStoreConfig | None, BeforeValidator(expand_switch)] = (
        ResponseStoreConfig()
    )

    @property
    def generators(self) -> dict[str, GeneratorConfig]:
        return {name: model for name, model in self.models.items() if isinstance(model, GeneratorConfig)}

    @property
    def adapter_hosts(self) -> dict[str, LocalConfig]:
        """The models that take adapters: all that load weights, but for custom modules."""
        return {
            name: model
            for name, model in self.models.items()
            if not isinstance(model, RemoteConfig) and model.source and not getattr(model, "factory", None)
        }

    @property
    def routers(self) -> dict[str, RouterConfig]:
        return {name: model for name, model in self.models.items() if isinstance(model, RouterConfig)}

    @property
    def references(self) -> list[tuple[str, str]]:
        """A (router or alias, target) pair for every name that one of them sends requests to."""
        targets = {name: router.targets for name, router in self.routers.items()} | self.aliases
        return [(referrer, name) for referrer, names in targets.items() for name in sorted(names)]

    @property
    def owners(self) -> dict[str, str]:
        """The base model of each adapter in the config, and each model's own name."""
        return dict(self._names())

    def _names(self) -> Iterable[tuple[str, str]]:
        for name, model in self.models.items():
            yield name, name
            if isinstance(model, AdapterHostConfig):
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
        # Only its files can tell what an encoder's adapter does.
        kinds |= {
            name: _ANY_ENCODER for name in kinds.keys() - self.models.keys() if kinds[name] != "generator"
        }
        for referrer, target in self.references:
            if target not in kinds and target not in self.aliases:
                if not (hosts := [model for model in self.adapter_hosts.values() if model.adapter_dir]):
                    hint = nearest(target, kinds)
                    raise ValueError(
                        f"'{referrer}' routes to '{target}', which is no model (did you mean '{hint}'?)"
                    )
                is_routed = referrer in routers or all(model.kind == "generator" for model in hosts)
                kinds[target] = "generator" if is_routed else _ANY  # it may appear in the folder later
        for alias, targets in self.aliases.items():
            found = {"router" if name in self.aliases else kinds[name] for name in targets} - {_ANY}
            found -= {_ANY_ENCODER} if found & {"embedder", "reranker"} else set()
            [kinds[alias], *others] = found or {"generator"}
            if others or kinds[alias] == "router":
                raise ValueError(f"the targets of '{alias}' must be of one kind, and no routers or aliases")
        check_routers(routers, kinds)
        return self

    @model_validator(mode="after")
    def _check_classifiers(self) -> Self:
        for name, router in self.routers.items():
            model = self.models.get(target := router.classifier or "")
            if model and not (model.kind in ("reranker", "router") and model.source):
                raise ValueError(f"the 'classifier' of '{name}' is '{target}', which does not classify")
        return self

    @model_validator(mode="after")
    def _check_vector_spaces(self) -> Self:
        for alias, weights in self.aliases.items():
            embedders = {
                name: weights[name] for name in weights if isinstance(self.models.get(name), EmbedderConfig)
            }
            if alias not in self.mixed_vector_aliases and self.has_several_spaces(embedders):
                raise ValueError(
                    f"'{alias}' {MIXES_SPACES}. To allow that, list it in 'mixed_vector_aliases'"
                )
        return self

    def has_several_spaces(self, weights: dict[str, float]) -> bool:
        """Return whether some embedders and their adapters, with these shares, give unrelated vectors."""
        spaces = {
            model.model_dump_json(include=_VECTOR_SPACE_KEYS) if (model := self.models.get(name)) else name
            for name, weight in weights.items()
            if weight
        }
        return len(spaces) > 1

    @model_validator(mode="after")
    def _check_steering(self) -> Self:
        for name, generator in self.generators.items():
            generator.check_adapters_steering(name)
        for name, router in self.routers.items():
            self.check_route_steering(name, router)
        return self

    def check_route_steering(self, router: str, routing: Routing) -> None:
        """Raise a ValueError if a route gives a direction to one of the config's models that lacks it."""
        for route in routing.all_routes:
            for model in route.models:
                for target in self.aliases.get(model, [model]):
                    # Only a request can show what a remote model or a later adapter has.
                    if generator := self.generators.get(owner := self.owners.get(unversioned(target), "")):
                        generator.check_directions(owner, router, route.params.steering)


def parse_config(args: Any) -> Config:
    """Validate `args`, or raise a ConfigError with a line for each problem."""
    try:
        return Config.model_validate(args)
    except ValidationError as error:
        lines = [format_problem(problem, ("args", *problem["loc"])) for problem in error.errors()]
        raise ConfigError("\n".join(lines)) from None


def format_problem(problem: ErrorDetails, location: Iterable[str | int]) -> str:
    """Describe a problem that pydantic found at a path of keys."""
    path = list(map(str, location))
    if path[:2] == ["args", "models"] and len(path) > 3 and path[3] in KINDS:
        del path[3]  # pydantic adds the union's tag, which is not a key in the file
    message = problem["msg"].removeprefix("Value error, ")
    if problem["type"].startswith("union_tag"):
        message = f"'kind' must be one of {', '.join(KINDS)}"
    elif problem["type"] not in ("value_error", "missing"):
        message += f", not {problem['input']!r}"
    return f"{'.'.join(path)}: {message}" if path else message
