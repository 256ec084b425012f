"""Adds the examples to the OpenAPI document, filled in with the names that this server has now.

An operation whose example has a `setup` gets `x-setup`: the example's `request`, and the `steps` that `/docs`
sends before it. One whose example has a `file` gets `x-file`, and one whose example cannot run on this server
gets `x-unavailable`.
"""

from copy import deepcopy
from typing import Any
from urllib.parse import quote

from app.admin.examples import Slot
from app.http.console.examples import EXAMPLES, NEW_ID, Example

JsonDict = dict[str, Any]


class _EmptySlot(Exception):
    """The server has nothing to fill a slot with."""

    def __init__(self, slot: Slot) -> None:
        self.slot = slot


def with_examples(document: JsonDict, values: dict[Slot, Any]) -> JsonDict:
    """Return a copy of `document` with the examples."""
    paths = deepcopy(document["paths"])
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
