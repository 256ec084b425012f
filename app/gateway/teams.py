"""What a caller's key means for a request: its limits, its usage, and its separation from other teams."""

import hashlib
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from app.config import RemoteConfig
from app.errors import RateLimited
from app.gateway.rate_limits import RateLimiter
from app.gateway.records import RecordBuffer
from app.gateway.turns import Pacer
from app.messages import GenerateRequest
from app.registry.context import RequestContext
from app.registry.keys import Caller, check_not_revoked
from app.registry.usage import Usage
from app.registry.view import RegistryView

_OFFLINE_PRIORITY = 2**63 - 1  # the lowest that a request can have
_REFUSAL_S = 0.02  # a key gets 50 prompt refusals a second, and any more are delayed


class TeamPolicy:
    """Applies the rules for keys below every protocol."""

    def __init__(self, view: RegistryView, records: RecordBuffer) -> None:
        self.limiter = RateLimiter()
        self._view, self._records, self._refusals = view, records, Pacer()

    async def admit_any(self, context: RequestContext) -> None:
        """Count a request to any route towards its key's rate, or raise. Offline requests do not count."""
        if (key := context.caller.key) and not context.is_offline:
            await self._pace_refusal(context.caller, partial(self.limiter.admit_any, key))

    async def admit(self, context: RequestContext) -> bool:
        """Count a request to a model towards its key's rate, or raise. Return False if done before."""
        if context.is_counted:
            return False
        if key := context.caller.key:
            self.check_not_revoked(context.caller)
            await self._pace_refusal(context.caller, partial(self.limiter.admit, key, context.is_offline))
        context.is_counted = True
        return True

    async def _pace_refusal(self, caller: Caller, admit: Callable[[], None]) -> None:
        """Delay a key's refusals if it gets many, so that clients that retry at once cannot flood us."""
        try:
            admit()
        except RateLimited:
            self._refusals.charge(caller.id, _REFUSAL_S)
            await self._refusals.wait(caller.id)
            raise

    def check_not_revoked(self, caller: Caller) -> None:
        if caller.key:
            check_not_revoked(caller.key, self._view.catalog.keys)

    def charge(self, caller: Caller, model: str, usage: Usage) -> None:
        self._records.add_usage(caller, model, usage)
        if caller.key:
            self.limiter.spend(caller.key, "tokens", usage.prompt_tokens + usage.completion_tokens)

    def fair_share_key(self, caller: Caller) -> str | None:
        """What a caller's share of the slots is counted under, or None if there are no teams."""
        return caller.id if self._view.catalog.keys else None

    def cache_scope(self, caller: Caller) -> str | None:
        """Return the namespace of a caller's cache entries. A shared hit would reveal another's prompt."""
        return caller.key.digest if caller.key and not self._view.config.share_prefix_cache else None

    def isolate(self, context: RequestContext, request: GenerateRequest) -> GenerateRequest:
        """Give a team's request a prefix cache of its own, and no priority over others' requests."""
        model = self._view.config.models[self._view.owner_of(request.target.model)]
        if context.is_offline and not isinstance(model, RemoteConfig):  # most servers refuse a priority
            request = replace(request, priority=_OFFLINE_PRIORITY)
        elif context.caller.key:
            request = replace(request, priority=max(0, request.priority))
        if scope := self.cache_scope(context.caller):
            salt = hashlib.sha256(repr((scope, request.cache_salt)).encode()).hexdigest()
            request = replace(request, cache_salt=salt)
        return request
