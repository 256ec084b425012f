"""Teams' keys, and what each key has used."""

import time
from dataclasses import asdict
from datetime import date

from app.admin.service import AdminService, Reply
from app.errors import Forbidden, InvalidRequest
from app.registry.catalog import TeamKey
from app.registry.changes import AddKey
from app.registry.context import current_request
from app.registry.etags import key_etag
from app.registry.keys import RESERVED_NAMES, key_digest, new_secret


class Keys(AdminService):
    async def create(
        self,
        name: str,
        models: list[str] | None,
        requests_per_minute: int | None,
        tokens_per_minute: int | None,
    ) -> Reply:
        """Create a key. The reply has its secret, of which only a hash is kept."""
        if name in RESERVED_NAMES:
            raise InvalidRequest(f"The name '{name}' stands for callers without a team's key.", "name")
        secret, allowed = new_secret(), None if models is None else tuple(dict.fromkeys(models))
        limits = requests_per_minute, tokens_per_minute
        key = TeamKey(name, key_digest(secret.encode()), secret[-4:], int(time.time()), allowed, *limits)
        await self._registry.change(AddKey(key))
        unknown = [model for model in allowed or () if not self._view.is_servable(model)]
        warning = f"There is no model {', '.join(map(repr, unknown[:10]))} yet." if unknown else None
        return self._changed(_describe(key) | {"key": secret}, warning)

    def describe(self) -> list[Reply]:
        return list(map(_describe, self._view.catalog.keys.values()))

    async def usage(self, since: date, until: date, key: str | None, model: str | None) -> list[Reply]:
        """Return the usage by key, model and day. A caller other than the admin gets only its own."""
        caller = current_request().caller
        if not caller.is_admin:
            if key not in (None, caller.name):
                raise Forbidden(f"The key '{caller.name}' may see only its own usage.", "key")
            key = caller.name
        await self._save_records()
        return await self._registry.storage.usage.query(str(since), str(until), key, model)

    async def recent_requests(self, name: str | None, limit: int) -> list[Reply]:
        """Return the records of the last requests. A caller other than the admin gets only its own."""
        await self._save_records()
        return await self._registry.storage.requests.newest(
            current_request().caller.visible_owner, name, limit
        )


def _describe(key: TeamKey) -> Reply:
    return {name: value for name, value in asdict(key).items() if name != "digest"} | {"etag": key_etag(key)}
