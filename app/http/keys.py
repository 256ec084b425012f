"""Who may ask, and who may change the server."""

import secrets
from dataclasses import dataclass

from fastapi import Request

from app.errors import InvalidApiKey


@dataclass(frozen=True)
class Keys:
    api: str | None = None
    admin: str | None = None  # it opens all that the API key does

    def check_client(self, request: Request) -> None:
        if self.api and not (_presents(request, self.api) | _presents(request, self.admin)):
            raise InvalidApiKey(
                "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY' or 'X-Api-Key: KEY'."
            )

    def check_admin(self, request: Request) -> None:
        if not self.admin:
            raise InvalidApiKey(
                "Routes that change the server are off. Start it with ROUNDHOUSE_ADMIN_KEY set."
            )
        if not _presents(request, self.admin):
            raise InvalidApiKey("This route needs the admin key. Send it as 'Authorization: Bearer KEY'.")


async def require_admin(request: Request) -> None:
    request.app.state.keys.check_admin(request)


def _presents(request: Request, key: str | None) -> bool:
    scheme, _, token = request.headers.get("Authorization", "").partition(" ")
    offered = (token if scheme.lower() == "bearer" else "", request.headers.get("X-Api-Key", ""))
    as_sent = [text.strip().encode("latin-1") for text in offered]
    return bool(key and sum(secrets.compare_digest(given, key.encode()) for given in as_sent))
