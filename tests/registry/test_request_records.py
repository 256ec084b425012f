"""The record of each request: in `/v1/requests`, the log, `Server-Timing` and OpenTelemetry's spans."""

import json

import pytest

from app.deployments.logs import wants_traces
from app.errors import ModelFault
from app.gateway import request_log
from app.gateway.tracing import SpanWriter
from app.messages import Delta, Started
from tests.otlp import receiving
from tests.registry.in_process import adapter_files, bearer, zipped
from tests.registry.test_teams import chat, new_key

TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
SECRET = [{"role": "user", "content": "xyzzy"}]


def recent(admin, key=None, **query):
    return admin.get("/v1/requests", params=query, headers=key).json()["data"]


def phases(reply):
    return [part.partition(";dur=")[0] for part in reply.headers["Server-Timing"].split(", ")]


def test_a_record_has_the_route_the_version_and_the_tokens(admin):
    admin.put("/v1/adapters/sql", content=zipped(adapter_files(1)))
    admin.put("/v1/aliases/reports", json={"targets": {"sql": 1}})
    chat(admin, new_key(admin) | {"X-Request-Id": "mine"}, model="reports", stream=True)
    chat(admin, None, model="auto")
    routed, aliased = recent(admin)
    assert (routed["route"], routed["label"], routed["model"]) == (["auto", "chat"], "数据", "chat")
    assert list(routed["ms"]) == ["receive", "route", "queue", "prefill", "decode", "reply"]
    assert sum(routed["ms"].values()) == pytest.approx(routed["total_ms"], abs=0.5)
    assert {key: value for key, value in aliased.items() if key not in ("time", "ms", "total_ms")} == {
        **{
            "id": "mine",
            "endpoint": "POST /v1/chat/completions",
            "status": 200,
            "outcome": "ok",
            "key": "team",
        },
        **{"route": ["reports", "sql"], "model": "sql", "version": 1, "fingerprint": "abc"},
        **{"prompt_tokens": 5, "cached_tokens": 2, "completion_tokens": 4, "finish_reasons": ["stop"]},
    }
    assert recent(admin, name="mine") == recent(admin, name="reports") == [aliased]


def test_a_key_sees_only_its_own_records(admin):
    one, two = new_key(admin, "one"), new_key(admin, "two")
    chat(admin, one)
    assert [len(recent(admin, key)) for key in (one, two, None)] == [1, 0, 1]


def test_server_timing_has_the_phases_that_ended_before_the_headers(admin):
    assert phases(chat(admin, None)) == ["receive", "queue", "prefill", "decode"]
    assert phases(chat(admin, None, stream=True)) == ["receive", "queue", "prefill"]
    embedded = admin.post("/v1/embeddings", json={"model": "embed", "input": "Hi"})
    assert phases(embedded) == ["receive", "queue", "compute"]


def test_the_log_has_a_line_for_every_request_and_no_prompt(admin, caplog, monkeypatch):
    monkeypatch.setattr(request_log.logger, "handlers", [caplog.handler])
    caplog.set_level("INFO", request_log.logger.name)
    new_key(admin)
    chat(admin, bearer("wrong"), messages=SECRET)
    chat(admin, None, messages=SECRET, model="missing")
    chat(admin, None, messages=SECRET, stop={"xyzzy": 1})
    admin.backend.events = [Started("abc", 5, 2), Delta("xyzzy", [1]), ModelFault("xyzzy")]
    chat(admin, None, messages=SECRET, stream=True)
    lines = [json.loads(each.message) for each in caplog.records if each.name == request_log.logger.name]
    assert [(line["status"], line["outcome"], line.get("key")) for line in lines] == [
        (200, "ok", "admin"),
        (401, "invalid_api_key", None),
        (404, "model_not_found", "admin"),
        (400, "invalid_request", "admin"),
        (200, "model_fault", "admin"),
    ]
    assert "xyzzy" not in str(lines)


@pytest.fixture(params=["http/protobuf", "grpc"])
def receiver(request, monkeypatch):
    with receiving(request.param) as receiver:
        for name, value in receiver.variables.items():
            monkeypatch.setenv(name, value)
        yield receiver


def test_spans_continue_the_callers_trace_and_hold_no_prompt(admin, receiver):
    admin.registry.gateway.request_log.tracer = (writer := SpanWriter()).write
    chat(admin, {"traceparent": f"00-{TRACE}-{PARENT}-01"}, messages=SECRET)
    chat(admin, {"traceparent": f"00-{TRACE}-{PARENT}-00"})  # not sampled
    chat(admin, {"traceparent": "nonsense"}, model="missing")
    writer.close()
    exports, spans = receiver.exports, receiver.spans
    assert "xyzzy" not in str(exports) and "roundhouse" in str(exports[0].resource_spans[0].resource)
    *children, root = (span for span in spans if span.trace_id.hex() == TRACE)
    assert (root.name, root.parent_span_id.hex()) == ("chat chat", PARENT)
    assert [span.name for span in children] == ["receive", "queue", "prefill", "decode", "reply"]
    assert {span.parent_span_id for span in children} == {root.span_id}
    attributes = {each.key: each.value.string_value or each.value.int_value for each in root.attributes}
    assert (attributes["gen_ai.response.model"], attributes["gen_ai.usage.output_tokens"]) == ("chat", 4)
    assert spans[-1].status.code == spans[-1].status.STATUS_CODE_ERROR
    assert [each.get("trace_id") for each in recent(admin)] == [spans[-1].trace_id.hex(), None, TRACE]


@pytest.mark.parametrize(
    ("variables", "is_on"),
    [
        ({"OTEL_SERVICE_NAME": "llm"}, False),
        ({"OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": "http://127.0.0.1:4318/v1/traces"}, True),
        ({"OTEL_TRACES_EXPORTER": "otlp"}, True),
        ({"OTEL_EXPORTER_OTLP_ENDPOINT": "http://127.0.0.1:4318", "OTEL_TRACES_EXPORTER": "none"}, False),
    ],
)
def test_tracing_is_off_without_the_standard_variables(variables, is_on):
    assert wants_traces(variables) == is_on
