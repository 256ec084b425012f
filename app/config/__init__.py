"""The typed config: what goes under `args` in a Serve config file."""

from app.config.application import KINDS, Config, ModelConfig, Weights, parse_config
from app.config.base import (
    INGRESS,
    NAME_PATTERN,
    REGISTRY,
    BackendConfig,
    Device,
    Dtype,
    Name,
    QueueConfig,
    SamplingConfig,
    Section,
    Source,
    SystemPrompt,
    nearest,
)
from app.config.encoders import CustomModuleConfig, EmbedderConfig, InputLimits, RerankerConfig
from app.config.generator import AdapterConfig, DiskCacheConfig, GeneratorConfig, SpeculationConfig
from app.config.remote import RemoteConfig
from app.config.router import Route, RouteConfig, RouteParams, RouterConfig, Routing, check_routers
from app.config.stages import MAX_STAGES, StageConfig, Stages, name_layers

__all__ = [
    "INGRESS",
    "KINDS",
    "MAX_STAGES",
    "NAME_PATTERN",
    "REGISTRY",
    "AdapterConfig",
    "BackendConfig",
    "Config",
    "CustomModuleConfig",
    "Device",
    "DiskCacheConfig",
    "Dtype",
    "EmbedderConfig",
    "GeneratorConfig",
    "InputLimits",
    "ModelConfig",
    "Name",
    "QueueConfig",
    "RemoteConfig",
    "RerankerConfig",
    "Route",
    "RouteConfig",
    "RouteParams",
    "RouterConfig",
    "Routing",
    "SamplingConfig",
    "Section",
    "Source",
    "SpeculationConfig",
    "StageConfig",
    "Stages",
    "SystemPrompt",
    "Weights",
    "check_routers",
    "name_layers",
    "nearest",
    "parse_config",
]
