"""What routes give back: JSON, and headers that say who answered."""

from typing import Any
from urllib.parse import quote

import pydantic_core
from fastapi.responses import JSONResponse

from app.gateway.routing import Decision


class Json(JSONResponse):
    """Several times faster than the standard library on a reply full of floats."""

    def render(self, content: Any) -> bytes:
        return pydantic_core.to_json(content)


def provenance(fingerprint: str | None, decision: Decision | None = None) -> dict[str, str]:
    headers = {"X-Model-Fingerprint": fingerprint} if fingerprint else {}
    if decision and decision.passed_over:
        headers["X-Route-Fallback"] = ", ".join(decision.passed_over)
    if decision and decision.label is not None:
        headers["X-Route-Label"] = quote(decision.label, safe=" /:")  # a label may be in any script
        headers["X-Route-Confidence"] = f"{decision.confidence:.4f}"
    return headers
