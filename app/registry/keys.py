"""API keys: who may send requests, and who may change the server."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass

from app.errors import InvalidApiKey


@dataclass(frozen=True)
class ApiKeys:
    """The server's two keys. Each check takes the keys that a request offers, and raises if none fits."""

    api: str | None = None
    admin: str | None = None  # it also allows everything that the API key does

    def check_client(self, offered: Sequence[bytes]) -> None:
        if self.api and not (_matches(offered, self.api) | _matches(offered, self.admin)):
            raise InvalidApiKey(
                "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY' or 'X-Api-Key: KEY'."
            )

    def check_admin(self, offered: Sequence[bytes]) -> None:
        if not self.admin:
            raise InvalidApiKey(
                "Routes that change the server are off. Start it with ROUNDHOUSE_ADMIN_KEY set."
            )
        if not _matches(offered, self.admin):
            raise InvalidApiKey("This route needs the admin key. Send it as 'Authorization: Bearer KEY'.")

    def identify(self, offered: Sequence[bytes]) -> str:
        """Return an id for the caller's key. Without an API key, all who lack the admin key share one."""
        return "admin" if _matches(offered, self.admin) else "api"


def _matches(offered: Sequence[bytes], key: str | None) -> bool:
    """Compare every offered key, so that the time taken gives nothing away."""
    return bool(key and sum(secrets.compare_digest(given, key.encode()) for given in offered))
