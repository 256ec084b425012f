"""What the admin routes share: a name in the path, and a reply that warns if its change will not last."""

from typing import Annotated, Any

from fastapi import Path

from app.config import NAME_PATTERN
from app.gateway.gateway import Gateway
from app.http.replies import Json

PathName = Annotated[str, Path(pattern=NAME_PATTERN)]
NOT_PERSISTENT = "The config has no `state_dir`, so this lasts only until the server ends."


def changed(gateway: Gateway, content: dict[str, Any], *warnings: str | None) -> Json:
    """Return the reply to a change, with any warnings as one `warning`."""
    sentences = [*warnings, None if gateway.config.state_dir else NOT_PERSISTENT]
    return Json(content | {"warning": " ".join(filter(None, sentences)) or None})
