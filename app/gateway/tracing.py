"""Exports requests' records as OpenTelemetry spans, with the GenAI semantic conventions."""

import os
from itertools import pairwise
from typing import Any

from opentelemetry import propagate, trace
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter

from app.registry.context import RequestContext
from app.registry.request_record import Summary

_ATTRIBUTES = {  # by the field of a request's summary
    "model": "gen_ai.response.model",
    "finish_reasons": "gen_ai.response.finish_reasons",
    "prompt_tokens": "gen_ai.usage.input_tokens",
    "cached_tokens": "gen_ai.usage.cache_read.input_tokens",
    "completion_tokens": "gen_ai.usage.output_tokens",
    "id": "roundhouse.request_id",
    **{key: f"roundhouse.{key}" for key in ("endpoint", "key", "route", "label", "outcome", "retries")},
    **{key: f"roundhouse.model.{key}" for key in ("version", "fingerprint")},
}
_MAX_QUEUED_SPANS = 16_384  # the SDK's 2,048 would hold under a second of small embedding requests


class SpanWriter:
    """Turns a finished record into a server span. A generation's has a child for each phase.

    The provider is not the global one, so that neither Ray nor FastAPI starts tracing through it.
    """

    def __init__(self) -> None:
        resource = Resource.create({"service.name": "roundhouse"}).merge(OTELResourceDetector().detect())
        self._provider = TracerProvider(resource=resource)
        queue = None if "OTEL_BSP_MAX_QUEUE_SIZE" in os.environ else _MAX_QUEUED_SPANS
        self._provider.add_span_processor(BatchSpanProcessor(_exporter(), max_queue_size=queue))
        self._tracer = self._provider.get_tracer("roundhouse")

    def write(self, context: RequestContext, summary: Summary) -> str | None:
        """Export a request's spans, and return the id of their trace if it is sampled."""
        record = context.record
        operation, requested = record.operation or "inference", record.route[0]

        def nanoseconds(monotonic: float) -> int:
            return int(record.arrival * 1e9) + int((monotonic - record.timeline[0][1]) * 1e9)

        attributes: dict[str, Any] = {
            "gen_ai.operation.name": operation,
            "gen_ai.provider.name": "roundhouse",
            "gen_ai.request.model": requested,
        } | {name: summary[key] for key, name in _ATTRIBUTES.items() if key in summary}
        attributes |= {f"roundhouse.ms.{phase}": spent for phase, spent in summary["ms"].items()}
        span = self._tracer.start_span(
            f"{operation} {requested}" if record.model else operation,  # an unknown name can be any text
            propagate.extract(context.trace_headers),
            trace.SpanKind.SERVER,
            attributes,
            start_time=nanoseconds(record.timeline[0][1]),
        )
        if not span.is_recording():
            return None
        if record.outcome not in ("ok", "cancelled"):
            span.set_attribute("error.type", record.outcome or "_OTHER")
            span.set_status(trace.StatusCode.ERROR)
        parent = trace.set_span_in_context(span)
        if operation in ("chat", "text_completion"):  # children would cost a short embedding 2% of its time
            for (phase, start), (_, end) in pairwise(record.timeline):
                self._tracer.start_span(phase, parent, start_time=nanoseconds(start)).end(nanoseconds(end))
        span.end(nanoseconds(record.timeline[-1][1]))
        return trace.format_trace_id(span.get_span_context().trace_id)

    def close(self) -> None:
        """Send the spans that are still queued."""
        self._provider.shutdown()


def _exporter() -> SpanExporter:
    protocol = os.getenv("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or os.getenv("OTEL_EXPORTER_OTLP_PROTOCOL", "")
    if protocol.strip().lower() == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

        return over_grpc.OTLPSpanExporter()
    from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

    return over_http.OTLPSpanExporter()
