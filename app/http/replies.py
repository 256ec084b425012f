"""What routes give back: JSON, and headers that say who answered."""

from typing import Any
from urllib.parse import quote

import pydantic_core
from fastapi.responses import JSONResponse

from app.gateway.routing import RouteDecision


class Json(JSONResponse):
    """Several times faster than the standard library on a reply full of floats."""

    def render(self, content: Any) -> bytes:
        return pydantic_core.to_json(content)


def provenance(fingerprint: str | None, decision: RouteDecision | None = None) -> dict[str, str]:
    headers = {"X-Model-Fingerprint": fingerprint} if fingerprint else {}
    if decision and decision.skipped:
        headers["X-Route-Fallback"] = ", ".join(decision.skipped)
    if decision and decision.label is not None:
        headers["X-Route-Label"] = quote(decision.label, safe=" /:")  # a label may be in any script
        headers["X-Route-Confidence"] = f"{decision.confidence:.4f}"
    return headers
