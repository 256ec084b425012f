"""What routes return: JSON responses, and headers that identify the model that answered."""

from typing import Any
from urllib.parse import quote

import pydantic_core
from fastapi.responses import JSONResponse

from app.gateway.routing import RouteDecision


class Json(JSONResponse):
    """A JSON response encoded by pydantic, which is several times faster than `json` on lists of floats."""

    def render(self, content: Any) -> bytes:
        return pydantic_core.to_json(content)


def model_headers(fingerprint: str | None, decision: RouteDecision | None = None) -> dict[str, str]:
    """Return the headers that give the model's fingerprint and, if it was routed to, the reason."""
    headers = {"X-Model-Fingerprint": fingerprint} if fingerprint else {}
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
