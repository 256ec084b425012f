"""Turns a reply into JSON that is the same on every run, and compares it with a release's recording."""

import json
import math
import re
from pathlib import Path

from tests.compat.corrections import is_corrected

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/interface.json"))
WORKSPACE = "$WORKSPACE"  # stands for the temporary folder that holds the models
TOLERANCE = 2e-4  # CPUs sum in different orders

_HEADERS = re.compile(r"x-.*|content-type|retry-after|access-control-.*")
_IDS = {"id", "call_id", "item_id", "x-request-id"}
_BY_TYPE = {"created", "created_at", "completed_at", "time_ms", "load_seconds", "sequence_number"}
_STREAMED_TEXT = {"content", "reasoning_content", "arguments", "text", "delta", "thinking", "partial_json"}


def read(release, name):
    return json.loads((release / f"{name}.json").read_text())


def write(release, name, cases):
    """Write one case on each line."""
    lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in cases.items()]
    (release / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def differences(recorded, actual, path=""):
    """A line for each recorded value that `actual` lacks or has changed. New fields are allowed."""
    if isinstance(recorded, dict) and isinstance(actual, dict):
        lines = [f"{path}/{key} is missing" for key in recorded if key not in actual]
        pairs = [(key, value, actual[key]) for key, value in recorded.items() if key in actual]
    elif isinstance(recorded, list) and isinstance(actual, list) and len(recorded) == len(actual):
        lines, pairs = [], zip(range(len(recorded)), recorded, actual, strict=True)
    else:
        same = type(recorded) is type(actual) and (
            math.isclose(recorded, actual, abs_tol=TOLERANCE) if type(actual) is float else recorded == actual
        )
        return [] if same else [f"{path} was {recorded!r}, and is {actual!r}"]
    return lines + [line for key, old, new in pairs for line in differences(old, new, f"{path}/{key}")]


def assert_unchanged(recorded, actual):
    lines = [line for line in differences(recorded, actual) if not is_corrected(line)]
    assert not lines, f"{len(lines)} recorded values differ:\n" + "\n".join(lines[:40])


def capture(response, workspace):
    """The status, headers and body of an HTTP response."""
    headers = {name: value for name, value in response.headers.items() if _HEADERS.fullmatch(name)}
    if "x-route-confidence" in headers:
        headers["x-route-confidence"] = float(headers["x-route-confidence"])
    text, kind = response.text.replace(str(workspace), WORKSPACE), headers.get("content-type", "")
    if "event-stream" in kind:
        body = _stream(text)
    elif text.startswith("# HELP"):
        body = _metrics(text)
    elif "json" in kind:
        body = json.loads(text)
    else:
        body = "<text>"
    if isinstance(body, dict) and "openapi" in body:
        body = _operations(body)
    return stable({"status": response.status_code, "headers": headers, "body": body})


def stable(value, key=None):
    """Replace ids, times and the engine's counters by their types, and round floats."""
    if key == "engine" and value:
        return {name: f"<{type(count).__name__}>" for name, count in value.items()}
    if isinstance(value, dict):
        return {name: stable(item, name) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [stable(item) for item in value]
    if key in _BY_TYPE:
        return f"<{type(value).__name__}>"
    if key in _IDS and isinstance(value, str):
        return re.sub(r"[0-9a-f][0-9a-f-]{15,}$", "<id>", value)
    return round(value, 6) if isinstance(value, float) else value


def _stream(text):
    """The events of a stream, with deltas joined: how many tokens share a chunk depends on timing."""
    events = []
    for block in text.removesuffix("\n\n").split("\n\n"):
        event = dict(line.split(": ", 1) for line in block.split("\n"))
        if event["data"] != "[DONE]":
            event["data"] = json.loads(event["data"])
        if events and (kind := _delta_kind(event)) and kind == _delta_kind(events[-1]):
            events[-1] = _joined(events[-1], event)
        else:
            events.append(event)
    return events


def _delta_kind(event):
    """Consecutive events of one kind are joined. It is None for an event that stands alone."""
    data = event["data"]
    if event.get("event", "").endswith((".delta", "block_delta")):
        return event["event"], data.get("index"), data.get("output_index")
    if "choices" in data and data["choices"] and "role" not in data["choices"][0].get("delta", {}):
        return "choices"
    return None


def _joined(old, new, key=None):
    if isinstance(old, dict) and isinstance(new, dict):
        return old | {name: _joined(old.get(name), item, name) for name, item in new.items()}
    if isinstance(old, list) and isinstance(new, list) and key in ("choices", "tool_calls"):
        by_index = {}
        for item in old + new:
            by_index[item["index"]] = _joined(by_index.get(item["index"]), item)
        return [by_index[index] for index in sorted(by_index)]
    if type(old) is type(new) and (isinstance(new, list) or (isinstance(new, str) and key in _STREAMED_TEXT)):
        return old + new
    return old if new is None else new


def _metrics(text):
    """Each family's type, and each sample's name and labels."""
    samples = dict(line.rsplit(" ", 1) for line in text.splitlines() if not line.startswith("#"))
    types = dict(re.findall(r"^# TYPE (\S+) (\S+)$", text, re.MULTILINE))
    return {"types": types, "samples": dict.fromkeys(samples, "<number>")}


def _operations(document):
    """The routes of an OpenAPI document, with the fields of each request."""

    def fields(operation):
        schema = operation.get("requestBody", {}).get("content", {}).get("application/json", {}).get("schema")
        found = {}
        for form in (schema or {}).get("oneOf", [schema or {}]):  # a route may take several forms of body
            if "$ref" in form:
                form = document["components"]["schemas"][form["$ref"].rpartition("/")[2]]
            found |= {name: name in form.get("required", []) for name in form.get("properties", {})}
        return found

    paths = document["paths"].items()
    return {f"{method.upper()} {path}": fields(each) for path, own in paths for method, each in own.items()}
