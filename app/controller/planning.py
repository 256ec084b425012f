"""Turns the body of a request to set a model into a checked change."""

from collections.abc import Callable
from dataclasses import replace

from app.config.spec import HIDDEN, Body, ModelSpec, differences
from app.errors import InvalidRequest, LoadError
from app.registry.changes import SetModel
from app.registry.state import ModelPlan
from app.registry.store import CatalogStore
from app.registry.trust import check_trusted
from app.sources.revisions import pin_revisions


def plan_model(
    store: CatalogStore,
    name: str,
    body: Body,
    check_options: Callable[[ModelSpec], None],
    etag: str | None = None,
    reload: bool = False,
) -> ModelPlan:
    """Return what it takes to give a model this body. This reads files and can call the hub."""
    before, configured = store.catalog, store.configured
    old = before.specs.get(name)
    spec = ModelSpec.parse({"deployment": old.options if old else {}} | body)
    if spec.runtime_env == HIDDEN and (known := old or configured.specs.get(name)):
        spec = spec.with_runtime_env(known.runtime_env)
    spec = check_trusted(spec, configured.config, configured.specs)
    check_options(spec)
    try:  # changing a setting must not bring newer weights
        spec = replace(spec, revisions=pin_revisions(spec.config, old))
    except LoadError as error:
        raise InvalidRequest(error.message, "source") from None
    change = SetModel(name, spec, reload, etag=etag)
    after = store.preview(change)
    new_adapters = after.new_adapters(before)
    for key, adapter in new_adapters.items():
        if adapter.error:
            raise InvalidRequest(f"adapters.{key}: {adapter.error}", "adapters")
    changed = differences(old.public_body if old else {}, spec.public_body)
    warnings = [warning for warning in after.warnings if warning not in before.warnings]
    if old is None:
        return ModelPlan(change, "added", changed, new_adapters, warnings)
    if reload or after.specs[name].replica_digest != old.replica_digest:
        return ModelPlan(change, "replaced", changed, new_adapters, warnings)
    return ModelPlan(change, "updated" if changed else "unchanged", changed, new_adapters, warnings)
