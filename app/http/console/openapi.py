"""Adds the examples to the OpenAPI document, filled in with the names that this server has now.

An operation whose example has a `setup` gets `x-setup`: the example's `request`, and the `steps` that `/docs`
sends before it. One whose example has a `file` gets `x-file`, and one whose example cannot run on this server
gets `x-unavailable`.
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
        _filled(example.needs, values)
        *steps, request = _requests(name, values)
    except _EmptySlot as error:
        operation["x-unavailable"] = True
        return [f"This server has no {error.slot.value}, so there is no example."]
    for parameter in operation.get("parameters", []):
        if parameter["name"] in example.parameters:
            parameter["example"] = _filled(example.parameters[parameter["name"]], values)
    if example.body:
        operation["requestBody"]["content"]["application/json"]["example"] = request["body"]
    if example.file:
        operation["x-file"] = request["file"]
    if steps:
        operation["x-setup"] = {"request": request, "steps": steps}
    return [example.note, _setup_note(example)]


def _setup_note(example: Example) -> str:
    if not example.setup:
        return ""
    uses_id = NEW_ID in [*example.parameters.values(), *(example.body or {}).values()]
    note = f"If the example is unedited, this page first runs that of `{example.setup}`"
    return note + (f", and puts the id that it gives in place of `{NEW_ID}`." if uses_id else ".")


def _requests(name: str, values: dict[Slot, Any]) -> list[JsonDict]:
    """The requests of an operation's example, after those that set it up."""
    example, (method, path) = EXAMPLES[name], name.split()
    parameters = {
        key: quote(str(value), safe="") for key, value in _filled(example.parameters, values).items()
    }
    content = _filled({"body": example.body, "file": example.file}, values)
    request = {"method": method, "path": path.format_map(parameters)} | content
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
    """Return a value for each slot that this server can fill from the names that the caller may use."""
    visible = view.names
    models = {name: view.config.models[name] for name in visible if name in view.config.models}

    def drawbacks(name: str) -> tuple[bool, ...]:
        state, is_logged = view.states[name], getattr(models[name], "decision_log", True)
        return (
            state.phase not in ("ready", "sleeping"),
            not is_logged,
            bool(state.info and state.info.features),
        )

    kinds = {name: models[name].kind for name in sorted(models, key=drawbacks)}
    adapters = {name: view.catalog.adapters[name] for name in visible if name in view.catalog.adapters}
    kinds |= dict.fromkeys(adapters, "generator")
    values: dict[Slot, Any] = {}
    for slot, fitting in _KINDS.items():
        values[slot] = next((name for name, kind in kinds.items() if kind in fitting), None)
    values |= {Slot.ANY_MODEL: next(iter(visible), None), Slot.LAST_MODEL: next(reversed(models), None)}
    values[Slot.BASE_MODEL] = view.first_of_kind("generator")
    if adapters:
        name, adapter = next(iter(adapters.items()))
        values |= {Slot.ADAPTER: name, Slot.ADAPTER_BASE: adapter.base, Slot.ADAPTER_SOURCE: adapter.source}
    values |= _router_values(view, values[Slot.ROUTER]) | _version_values(view, set(visible))
    return {slot: value for slot, value in values.items() if value is not None}


def _router_values(view: RegistryView, name: str | None) -> dict[Slot, Any]:
    if name is None or (routing := view.routing(name)) is None:
        return {}
    info = view.info(name)
    return {
        Slot.ROUTER_FEATURES: [0.0] * (info.features if info else 0),
        Slot.ROUTER_THRESHOLD: routing.min_confidence,
        Slot.LOGGING_ROUTER: name if view.config.routers[name].decision_log else None,
    }


def _version_values(view: RegistryView, visible: set[str]) -> dict[Slot, Any]:
    values: dict[Slot, Any] = {}
    for name, history in view.catalog.histories.items():
        if name in visible and history.base:
            values |= {Slot.PUSHED_ADAPTER: name, Slot.ADAPTER_VERSION: history.current}
        elif name in visible:
            values |= {Slot.PUSHED_ROUTER: name, Slot.ROUTER_VERSION: history.current}
    return values
