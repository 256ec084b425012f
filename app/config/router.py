"""The configs of a router and its routes."""

import graphlib
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt, model_validator

from app.config.base import SamplingConfig, Section, Source, SteeringScales, TargetName, expand_switch
from app.config.capture import CaptureLimits
from app.config.encoders import CustomModuleConfig


class RouteParams(SamplingConfig):
    """Generation parameters that a route applies where the request leaves them out."""

    max_tokens: PositiveInt | None = None
    enable_thinking: bool | None = None
    thinking_token_budget: NonNegativeInt | None = None
    chat_template_kwargs: dict[str, Any] = {}
    steering: SteeringScales = {}


class RouteConfig(Section):
    """A route: the model that serves one label, its parameters, and the fallbacks to try in order."""

    model: TargetName
    params: RouteParams = RouteParams()
    fallbacks: Annotated[list[TargetName], Field(max_length=8)] = []  # if it is overloaded or down

    @property
    def models(self) -> list[str]:
        return [self.model, *self.fallbacks]


def _expand_route_shorthand(value: Any) -> Any:
    """Accept a bare model name in place of a route's section."""
    return value if isinstance(value, dict | RouteConfig) else {"model": value}


Route = Annotated[RouteConfig, BeforeValidator(_expand_route_shorthand)]


class Routing(Section):
    """A router's routing table: the part of its config that can be changed at run time."""

    routes: dict[str, Route] = {}
    default: Route | None = None
    min_confidence: Annotated[float, Field(ge=0, le=1)] | None = None  # None: as calibrated, or else 0.5

    @model_validator(mode="after")
    def _check_default(self) -> Self:
        if self.routes and self.default is None:
            raise ValueError("'routes' needs a 'default': the model for any other label")
        return self

    @property
    def all_routes(self) -> list[RouteConfig]:
        """The default route, if there is one, and those of the labels."""
        return [route for route in (self.default, *self.routes.values()) if route]

    @property
    def targets(self) -> set[str]:
        """Every model that a route or a fallback names."""
        return {name for route in self.all_routes for name in route.models}


class RouterConfig(CustomModuleConfig, Routing):
    """A text classifier whose label chooses the model that answers a request."""

    kind: Literal["router"] = "router"
    source: Source = ""  # none with a `classifier`
    classifier: TargetName | None = None  # another model or an adapter, which decides in this one's place
    examples: str | None = None
    labels: list[str] = []  # the names of a factory module's logits, in order
    features: NonNegativeInt = 0  # how many numeric features a factory module takes
    runtime: Literal["auto", "eager", "onnx", "compiled"] = "auto"  # type: ignore[assignment]
    buckets: Annotated[list[PositiveInt], Field(min_length=1)] = [16, 32, 64, 128, 256]
    decision_log: Annotated[CaptureLimits | None, BeforeValidator(expand_switch)] = None
    when_unavailable: Literal["wait", "default"] = "wait"  # `default`: skip the router, and take that route

    @property
    def sources(self) -> dict[str, str]:
        return {} if self.classifier else super().sources

    def for_pushed(self, folder: str) -> Self:
        """Return this config for a pushed version, which is a whole router and may run no code."""
        own: dict[str, Any] = {"revision": None, "examples": None, "factory": None, "checkpoint": None}
        own |= {"labels": [], "features": 0, "routes": {}, "trust_remote_code": False}
        return self.model_copy(update=own | {"source": folder})

    @model_validator(mode="after")
    def _check_runtime_and_factory(self) -> Self:
        if not (self.source or self.classifier):
            raise ValueError("a router needs a 'source', or the name of a 'classifier'")
        for key in ("source", "examples", "factory", "adapters", "adapter_dir") if self.classifier else ():
            if getattr(self, key):
                raise ValueError(f"a router with a 'classifier' loads no model, so it takes no '{key}'")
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


def check_routers(routers: Mapping[str, set[str]], roles: Mapping[str, str]) -> None:
    """Raise a ValueError unless every route ends at a model that generates."""
    for router, targets in routers.items():
        for target in sorted(targets):
            if roles[target] != "generator" and not routers.get(target):
                raise ValueError(f"'{router}' routes to '{target}', which cannot generate text")
    check_no_cycle(routers)


def check_no_cycle(routers: Mapping[str, set[str]]) -> None:
    """Raise a ValueError if routers lead to each other. Each is given with its targets."""
    try:
        graphlib.TopologicalSorter(routers).prepare()
    except graphlib.CycleError as cycle:
        raise ValueError(f"routers form a cycle: {' → '.join(reversed(cycle.args[1]))}") from None
