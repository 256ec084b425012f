"""The headers of a call and of its reply. gRPC has the same ones, as metadata."""

import base64
from collections.abc import Mapping
from urllib.parse import quote

from app.errors import RateLimited, RemoteError, RoundhouseError, http_status
from app.gateway.gateway import Generation
from app.gateway.routing import RouteDecision
from app.messages import EncoderResult
from app.protocol.ignored import ignored_headers
from app.registry.context import RequestContext

CLIENT_TIMEOUT_S = 60.0  # for a client that neither sends nor reads
_SESSION_HEADERS = ("x-session-id", "session-id", "session_id", "x-claude-code-session-id")


def begin_request(headers: Mapping[str, str], is_strict: bool) -> RequestContext:
    """Create the context of a request that has just come in, and make it the current one."""
    session = next(filter(None, map(headers.get, _SESSION_HEADERS)), None)
    trace = {name: value for name in ("traceparent", "tracestate") if (value := headers.get(name))}
    request_id = loggable_id(headers.get("x-request-id", ""))
    context = RequestContext(request_id, session=session, is_strict=is_strict, trace_headers=trace)
    context.activate()
    return context


def loggable_id(request_id: str) -> str:
    """Return a client's id for its request as one short word."""
    return quote(request_id[:128], safe=":")


def context_headers(context: RequestContext) -> dict[str, str]:
    """Return the headers that name a request's ignored inputs, and give the phases that it has finished."""
    phases = context.record.milliseconds().items()
    timing = ", ".join(f"{phase};dur={milliseconds}" for phase, milliseconds in phases)
    return ignored_headers(context) | ({"server-timing": timing} if timing else {})


def offered_keys(headers: Mapping[str, str]) -> list[bytes]:
    """Return the API keys in a request's headers."""
    scheme, _, token = headers.get("authorization", "").partition(" ")
    offered = (token if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
    keys = [key.strip().encode("latin-1") for key in offered]
    return [*keys, _basic_password(token)] if scheme.lower() == "basic" else keys


def _basic_password(token: str) -> bytes:
    """Return the password of HTTP Basic credentials, which a client takes from its URL or a netrc file."""
    try:
        return base64.b64decode(token).partition(b":")[2]
    except ValueError:
        return b""


def retry_after(error: RoundhouseError) -> str | None:
    """Return the `Retry-After` header for an error, if it has one."""
    if isinstance(error, RateLimited):
        return f"{error.retry_after_s:g}"
    if isinstance(error, RemoteError) and error.retry_after:
        return error.retry_after
    return "1" if http_status(error)[0] == 429 else None


def model_headers(
    fingerprint: str | None, decision: RouteDecision | None = None, truncated: int = 0
) -> dict[str, str]:
    """Return the headers that give the model's fingerprint, why it was routed to, and the inputs it cut."""
    headers = {"X-Model-Fingerprint": fingerprint} if fingerprint else {}
    if truncated:
        headers["X-Truncated"] = str(truncated)
    if decision and decision.id:
        headers["X-Decision-Id"] = decision.id
    if decision and decision.skipped:
        headers["X-Route-Fallback"] = ", ".join(decision.skipped)
    if decision and decision.label is not None:
        headers["X-Route-Label"] = quote(decision.label, safe=" /:")  # a label may not be ASCII
        headers["X-Route-Confidence"] = f"{decision.confidence:.4f}"
        if decision.confidence < decision.threshold:
            headers["X-Route-Below-Threshold"] = f"{decision.threshold:.4f}"
    return headers


def generation_headers(generation: Generation) -> dict[str, str]:
    started = generation.started
    headers = model_headers(started.fingerprint, generation.decision, started.truncated)
    capture_id = generation.capture and generation.capture.id
    others = {"X-Steering": started.steering, "X-Capture-Id": capture_id}
    return headers | {name: value for name, value in others.items() if value}


def encoder_headers(*results: EncoderResult) -> dict[str, str]:
    """Return the headers of a reply that is made of these results, all from one model."""
    return model_headers(results[0].fingerprint, truncated=sum(result.truncated for result in results))
