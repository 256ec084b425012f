"""Turns the body of a request to set a model into a checked change."""

from collections.abc import Callable
from dataclasses import replace

from app.config.spec import Body, ModelSpec, differences
from app.errors import InvalidRequest, LoadError
from app.registry.changes import SetModel
from app.registry.state import ModelPlan
from app.registry.store import CatalogStore
from app.registry.trust import check_trusted
from app.sources.revisions import pin_revisions


def plan_model(
    store: CatalogStore, change: SetModel, body: Body, check_options: Callable[[ModelSpec], None]
) -> ModelPlan:
    """Return the plan that gives `change` its spec from `body`. This reads files and can call the hub."""
    before, configured = store.catalog, store.configured
    old = before.specs.get(change.name)
    spec = ModelSpec.parse({"deployment": old.options if old else {}} | body)
    spec = check_trusted(spec, configured.config, configured.specs)
    check_options(spec)
    try:  # changing a setting must not bring newer weights
        spec = replace(spec, revisions=pin_revisions(spec.config, old))
    except LoadError as error:
        raise InvalidRequest(error.message, "source") from None
    change = replace(change, spec=spec)
    after = store.preview(change)
    new_adapters = after.new_adapters(before)
    for name, adapter in new_adapters.items():
        if adapter.error:
            raise InvalidRequest(f"adapters.{name}: {adapter.error}", "adapters")
    changed = differences(old.body if old else {}, spec.body)
    warnings = [warning for warning in after.warnings if warning not in before.warnings]
    if old is None:
        return ModelPlan(change, "added", changed, new_adapters, warnings)
    if change.reload or after.specs[change.name].replica_digest != old.replica_digest:
        return ModelPlan(change, "replaced", changed, new_adapters, warnings)
    return ModelPlan(change, "updated" if changed else "unchanged", changed, new_adapters, warnings)
