"""Sends the record of each finished request to the log, the tracer and the list of recent requests."""

import json
import logging
from collections.abc import Callable

from app.gateway.records import RecordBuffer
from app.registry.context import RequestContext
from app.registry.request_record import Summary

logger = logging.getLogger("roundhouse.requests")
logger.propagate = False  # an ingress replica gives it a file of its own

Tracer = Callable[[RequestContext, Summary], str | None]  # it returns the trace's id


class RequestLog:
    """Ends requests' records. Each protocol calls `finish` once for each request."""

    def __init__(self, records: RecordBuffer) -> None:
        self._records = records
        self.tracer: Tracer | None = None

    def finish(self, context: RequestContext, endpoint: str, status: int | str | None) -> None:
        """`status` is HTTP's or gRPC's, or None if the client left before a reply began."""
        record = context.record
        record.enter("end")
        if not record.outcome and status in (200, "OK", None):
            record.outcome = "ok" if status else "cancelled"
        summary = {"id": context.id, "endpoint": endpoint, "status": status} | record.summary()
        if context.is_authenticated:
            summary["key"] = context.caller.name
        if record.model or (record.route and record.outcome != "ok"):
            if self.tracer and (trace_id := self.tracer(context, summary)):
                summary["trace_id"] = trace_id
            if not context.is_offline:
                self._records.add_request(context.caller, summary)
        if logger.handlers:
            logger.info(json.dumps(summary))
