"""Pins a model's sources to the hub's commits, so that a replica started next week loads the same weights."""

from app.config import GeneratorConfig, ModelConfig, RemoteConfig
from app.config.spec import ModelSpec
from app.sources.resolve import is_hub_file, is_local, resolve_revision


def wanted_revisions(model: ModelConfig) -> dict[str, str | None]:
    """Return every source of the model, with the revision that the config asks of it."""
    if isinstance(model, RemoteConfig) or not model.source:
        return {}
    return dict.fromkeys(model.sources.values()) | {model.source: model.revision}


def sources_to_pin(model: ModelConfig) -> dict[str, str | None]:
    """Return those of `wanted_revisions` and of the steering files that are on the hub."""
    steering = model.steering.values() if isinstance(model, GeneratorConfig) else ()
    files = dict.fromkeys(each.source for each in steering if is_hub_file(each.source))
    return files | {
        source: wanted for source, wanted in wanted_revisions(model).items() if not is_local(source)
    }


def pin_revisions(model: ModelConfig, previous: ModelSpec | None = None) -> dict[str, str | None]:
    """Return the commit of each source. One that `previous` asked for in the same way keeps its commit."""
    asked, pinned = (sources_to_pin(previous.config), previous.revisions) if previous else ({}, {})
    return {
        source: pinned[source]
        if source in pinned and asked[source] == revision
        else resolve_revision(source, revision)
        for source, revision in sources_to_pin(model).items()
    }
