"""Adds the examples to the OpenAPI document, filled in with the names that this server has now.

An operation whose example has a `setup` gets `x-setup`: the example's `request`, and the `steps` that `/docs`
sends before it. One whose example cannot run on this server gets `x-unavailable`.
"""

from copy import deepcopy
from typing import Any
from urllib.parse import quote

from app.http.console.examples import EXAMPLES, NEW_ID, Example, Slot
from app.registry.view import RegistryView

JsonDict = dict[str, Any]
_KINDS = {
    Slot.CHAT_MODEL: ("generator", "remote"),
    Slot.GENERATOR: ("generator",),
    Slot.EMBEDDER: ("embedder",),
    Slot.RERANKER: ("reranker",),
    Slot.ROUTER: ("router",),
    Slot.ANY_ENCODER: ("embedder", "reranker", "router"),
}


class _EmptySlot(Exception):
    """The server has nothing to fill a slot with."""

    def __init__(self, slot: Slot) -> None:
        self.slot = slot


def with_examples(document: JsonDict, view: RegistryView) -> JsonDict:
    """Return a copy of `document` with the examples."""
    paths, values = deepcopy(document["paths"]), _slot_values(view)
    for path, operations in paths.items():
        for method, operation in operations.items():
            if (name := f"{method.upper()} {path}") in EXAMPLES:
                notes = _add_example(operation, name, values)
                operation["description"] = "\n\n".join(filter(None, [operation.get("description"), *notes]))
    return document | {"paths": paths}


def _add_example(operation: JsonDict, name: str, values: dict[Slot, Any]) -> list[str]:
    """Add an operation's example, and return what its reader should know about it."""
    example = EXAMPLES[name]
    try:
        *steps, request = _requests(name, values)
    except _EmptySlot as error:
        operation["x-unavailable"] = True
        return [f"This server has no {error.slot.value}, so there is no example."]
    for parameter in operation.get("parameters", []):
        if parameter["name"] in example.parameters:
            parameter["example"] = _filled(example.parameters[parameter["name"]], values)
    for content in operation.get("requestBody", {}).get("content", {}).values():
        content["example"] = request["body"]
    if steps:
        operation["x-setup"] = {"request": request, "steps": steps}
    return [example.note, _setup_note(example)]


def _setup_note(example: Example) -> str:
    if not example.setup:
        return ""
    uses_id = NEW_ID in [*example.parameters.values(), *(example.body or {}).values()]
    note = f"If the example is unedited, this page first runs that of `{example.setup}`"
    return note + (f", and puts its `id` in place of `{NEW_ID}`." if uses_id else ".")


def _requests(name: str, values: dict[Slot, Any]) -> list[JsonDict]:
    """The requests of an operation's example, after those that set it up."""
    example, (method, path) = EXAMPLES[name], name.split()
    parameters = {
        key: quote(str(value), safe="") for key, value in _filled(example.parameters, values).items()
    }
    request = {"method": method, "path": path.format_map(parameters), "body": _filled(example.body, values)}
    return [*(_requests(example.setup, values) if example.setup else []), request]


def _filled(value: Any, values: dict[Slot, Any]) -> Any:
    match value:
        case Slot() if value not in values:
            raise _EmptySlot(value)
        case Slot():
            return values[value]
        case dict():
            return {_filled(key, values): _filled(item, values) for key, item in value.items()}
        case list():
            return [_filled(item, values) for item in value]
    return value


def _slot_values(view: RegistryView) -> dict[Slot, Any]:
    """A value for each slot that this server can fill. Models that can answer a plain request come first."""

    def drawbacks(name: str) -> tuple[bool, bool]:
        state = view.states[name]
        return state.phase not in ("ready", "sleeping"), bool(state.info and state.info.features)

    models = view.config.models
    names = sorted(models, key=drawbacks)
    values: dict[Slot, Any] = {Slot.ANY_MODEL: names[0], Slot.LAST_MODEL: list(models)[-1]}
    for slot, kinds in _KINDS.items():
        if name := next((name for name in names if models[name].kind in kinds), None):
            values[slot] = name
    if (router := values.get(Slot.ROUTER)) and (routing := view.routing(router)):
        info = view.info(router)
        values[Slot.ROUTER_FEATURES] = [0.0] * (info.features if info else 0)
        values[Slot.ROUTER_THRESHOLD] = routing.min_confidence
    if adapter := next((each for each in view.catalog.adapters.values() if each.files), None):
        values |= {Slot.ADAPTER_BASE: adapter.base, Slot.ADAPTER_SOURCE: adapter.source}
    return values
