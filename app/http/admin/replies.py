"""What the admin routes share: a name in the path, a condition in the query, and the reply to a change."""

from typing import Annotated, Any

from fastapi import Path, Query

from app.config import NAME_PATTERN
from app.gateway.gateway import Gateway
from app.http.replies import Json
from app.registry.keys import STALE_AFTER_S

PathName = Annotated[str, Path(pattern=NAME_PATTERN)]
EtagQuery = Annotated[
    str | None, Query(description="The `etag` from the listing. If it is no longer that, the answer is 409.")
]


def changed(gateway: Gateway, content: dict[str, Any], *warnings: str | None) -> Json:
    """Return the reply to a change of the catalog. It says how many ingress replicas may not have it yet."""
    if unconfirmed := gateway.view.unconfirmed_replicas:
        warnings += (
            f"The change is saved, but {unconfirmed} of the ingress replicas did not confirm it. One that "
            f"is cut off goes on as before, and stops accepting teams' keys within {STALE_AFTER_S} s.",
        )
    warning = " ".join(filter(None, warnings)) or None
    return Json(content | {"unconfirmed_replicas": unconfirmed, "warning": warning})
