"""Turns a reply into JSON that is the same on every run, and compares it with a release's recording."""

import json
import math
import re
from pathlib import Path

HERE = Path(__file__).parent
RELEASES = sorted(path.parent for path in HERE.glob("*/served.json"))
WORKSPACE = "$WORKSPACE"  # stands for the temporary folder that holds the models
TOLERANCE = 2e-4  # CPUs sum in different orders

_HEADERS = re.compile(r"x-.*|content-type|retry-after|access-control-.*")
_STREAMED_TEXT = {"content", "reasoning_content", "arguments", "text", "delta", "thinking", "partial_json"}
# The fields whose values programs branch on.
_NAMES = {"status", "content-type", "event", "type", "object", "role", "code", "param", "model", "label"}
# The fields of a stored thing that change with the release or with the run.
_UNSTABLE = {"fingerprint", "x-model-fingerprint", "x-request-id", "decision_id", "time_ms"}
_BY_TOKEN = {"top_logprobs"}  # in a text completion, its keys are tokens


def read(folder, name):
    return json.loads((folder / f"{name}.json").read_text())


def write(folder, name, cases):
    """Write one case on each line."""
    lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in cases.items()]
    (folder / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def differences(recorded, actual, path=""):
    """A line for each recorded value that `actual` lacks or has changed. New fields are allowed."""
    if isinstance(recorded, dict) and isinstance(actual, dict):
        lines = [f"{path}/{key} is missing" for key in recorded if key not in actual]
        pairs = [(key, value, actual[key]) for key, value in recorded.items() if key in actual]
    elif isinstance(recorded, list) and isinstance(actual, list) and len(recorded) == len(actual):
        lines, pairs = [], zip(range(len(recorded)), recorded, actual, strict=True)
    elif recorded == "<any>":
        return []
    else:
        same = type(recorded) is type(actual) and (
            math.isclose(recorded, actual, abs_tol=TOLERANCE) if type(actual) is float else recorded == actual
        )
        return [] if same else [f"{path} was {recorded!r}, and is {actual!r}"]
    return lines + [line for key, old, new in pairs for line in differences(old, new, f"{path}/{key}")]


def assert_unchanged(recorded, actual):
    lines = differences(recorded, actual)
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
    elif kind.startswith("application/json") and "jsonl" not in kind:
        body = json.loads(text)
    elif "html" not in kind:
        body = text
    else:
        body = "<text>"
    if isinstance(body, dict) and "openapi" in body:
        body = _operations(body)
    return {"status": response.status_code, "headers": headers, "body": body}


def fields(value, key=None):
    """A reply's fields and their types, without texts or numbers. A list has an entry per kind of item."""
    if isinstance(value, dict):
        is_by_token = key in _BY_TOKEN and "logprob" not in value
        return {} if is_by_token else {name: fields(item, name) for name, item in value.items()}
    if isinstance(value, list | tuple):
        kinds = {}
        for item in value:
            kinds[_kind(item)] = _merged(kinds.get(_kind(item), "<any>"), fields(item, key))
        return kinds
    if value is None:
        return "<any>"
    return value if key in _NAMES else f"<{type(value).__name__}>"


def values(value, key=None):
    """A reply about stored things, whole but for what may differ between runs and releases."""
    if key in _UNSTABLE:
        return fields(value)
    if isinstance(value, dict):
        unstable = ["created"] if value.get("object") == "model" else []  # that is when the server started
        return {name: values(item, name) for name, item in value.items() if name not in unstable}
    if isinstance(value, list):
        return [values(item) for item in value]
    return round(value, 6) if isinstance(value, float) else value


def _kind(item):
    return f"[{item.get('event') or item.get('type') or ''}]" if isinstance(item, dict) else "[]"


def _merged(old, new):
    if isinstance(old, dict) and isinstance(new, dict):
        return old | {name: _merged(old.get(name, "<any>"), item) for name, item in new.items()}
    return new if old == "<any>" else old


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

    def parameters(operation):
        schema = operation.get("requestBody", {}).get("content", {}).get("application/json", {}).get("schema")
        found = {}
        for form in (schema or {}).get("oneOf", [schema or {}]):  # a route may take several forms of body
            if "$ref" in form:
                form = document["components"]["schemas"][form["$ref"].rpartition("/")[2]]
            found |= {name: name in form.get("required", []) for name in form.get("properties", {})}
        return found

    paths = document["paths"].items()
    return {f"{verb.upper()} {path}": parameters(each) for path, own in paths for verb, each in own.items()}
