"""Loads a generator's steering directions, and chooses those that apply to a request."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from app.config import MAX_STEERING_SCALE, GeneratorConfig
from app.engine.served_model import ServedModel
from app.errors import InvalidRequest, LoadError
from app.messages import GenerateRequest
from app.models.checkpoint import read_config
from app.sources.digests import steered_fingerprint
from app.sources.steering_files import Direction, Shape, read_direction


@dataclass(frozen=True)
class RequestSteering:
    """The steering of one request: its own scales on top of its adapter's defaults."""

    scales: tuple[float, ...]  # for `Span.steering`
    header: str  # for `Started.steering`
    model_fingerprint: str  # of the weights and the adapter's defaults, which the reply names
    extra_keys: tuple[tuple[str, float], ...]  # for the prefix cache: each direction's digest and scale


def direction_shape(folder: Path) -> Shape:
    """Return a model's number of layers and its hidden size."""
    config = read_config(folder).get_text_config()
    return config.num_hidden_layers, config.hidden_size


def load_directions(config: GeneratorConfig, folder: Path) -> dict[str, Direction]:
    """Read a generator's steering files, in the order in which they are applied: that of their names."""
    directions = {}
    for name, entry in sorted(config.steering.items()):
        try:
            directions[name] = read_direction(entry, direction_shape(folder))
        except LoadError as error:
            raise LoadError(f"Steering '{name}': {error.message}") from None
    return directions


def resolve_steering(model: ServedModel, request: GenerateRequest) -> RequestSteering:
    """Return a request's steering, or refuse it. A resumed stream must get what it began with."""
    target, known = request.target, model.directions
    defaults = model.config.default_steering(target.model)
    scales = defaults | (request.steering or {})
    applied = {name: float(scale) for name, scale in sorted(scales.items()) if scale}
    header = ", ".join(f"{name};hash={known.get(name)};scale={scale}" for name, scale in applied.items())
    target.check_steering(header)
    _check_scales(target.model, scales, known)
    return RequestSteering(
        tuple(applied.get(name, 0.0) for name in known) if applied else (),
        header,
        steered_fingerprint(model.fingerprint, known, defaults),
        tuple((known[name], scale) for name, scale in applied.items()),
    )


def _check_scales(model: str, scales: Mapping[str, float], known: Mapping[str, str]) -> None:
    for name, scale in scales.items():
        if name not in known:
            others = f"Its directions are: {', '.join(known)}." if known else "Its config has no `steering`."
            message = f"Model '{model}' has no steering direction {name[:200]!r}. {others}"
            raise InvalidRequest(message, "steering")
        if not abs(scale) <= MAX_STEERING_SCALE:
            limits = f"-{MAX_STEERING_SCALE} and {MAX_STEERING_SCALE}"
            raise InvalidRequest(f"The scale of '{name}' must be between {limits}, not {scale}.", "steering")
