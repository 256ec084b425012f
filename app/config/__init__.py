"""The typed config: what goes under `args` in a Serve config file."""

from app.config.application import Config, ModelConfig, ResponseStoreConfig, Weights, parse_config
from app.config.base import (
    INGRESS,
    NAME_PATTERN,
    NAME_RULE,
    REGISTRY,
    BackendConfig,
    Name,
    QueueConfig,
    SamplingConfig,
    Section,
    SystemPrompt,
    nearest,
)
from app.config.encoders import CustomModuleConfig, EmbedderConfig, EncoderConfig, RerankerConfig
from app.config.generator import (
    AdapterConfig,
    DiskCacheConfig,
    GeneratorConfig,
    RemoteConfig,
    SpeculationConfig,
    StageConfig,
    name_layers,
)
from app.config.router import RouteConfig, RouteParams, RouterConfig, Routing, check_routers

__all__ = [
    "INGRESS",
    "NAME_PATTERN",
    "NAME_RULE",
    "REGISTRY",
    "AdapterConfig",
    "BackendConfig",
    "Config",
    "CustomModuleConfig",
    "DiskCacheConfig",
    "EmbedderConfig",
    "EncoderConfig",
    "GeneratorConfig",
    "ModelConfig",
    "Name",
    "QueueConfig",
    "RemoteConfig",
    "RerankerConfig",
    "ResponseStoreConfig",
    "RouteConfig",
    "RouteParams",
    "RouterConfig",
    "Routing",
    "SamplingConfig",
    "Section",
    "SpeculationConfig",
    "StageConfig",
    "SystemPrompt",
    "Weights",
    "check_routers",
    "name_layers",
    "nearest",
    "parse_config",
]
