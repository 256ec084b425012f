"""The JSON response that routes return."""

from typing import Any

import pydantic_core
from fastapi.responses import JSONResponse


class Json(JSONResponse):
    """A JSON response encoded by pydantic, which is several times faster than `json` on lists of floats."""

    def render(self, content: Any) -> bytes:
        return pydantic_core.to_json(content)
