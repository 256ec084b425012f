"""Each team key's limits on requests and tokens a minute."""

import math
import time
from collections import Counter
from collections.abc import Mapping

from app.errors import RateLimited
from app.registry.catalog import TeamKey
from app.registry.state import Spending

_BATCH_RESERVE = 0.5  # a batch leaves this share of a limit to its key's live requests
# A key with a limit on requests may send so many more that reach no model: polls, uploads and bad requests.
OTHER_REQUESTS_PER_MINUTE = 300
_ANY = "requests of any kind"


class RateLimiter:
    """A token bucket for each limit of each key, which holds a minute's worth and refills evenly.

    Every ingress replica has whole buckets, and takes from them what the others report having spent. Tokens
    are known only as they are used, so that bucket can go into debt.
    """

    def __init__(self) -> None:
        self.spent = Counter[tuple[str, str]]()  # here, since the start
        # How far each bucket was from full, and when.
        self._used: dict[tuple[str, str], tuple[float, float]] = {}
        self._peers: dict[str, Spending] | None = None

    def admit(self, key: TeamKey, is_batch: bool) -> None:
        """Count a request to a model, or raise if one of its key's buckets is empty."""
        for unit in ("requests", "tokens"):
            self._check(key, unit, 1 - _BATCH_RESERVE * is_batch)
        self.spend(key, "requests", 1)

    def admit_any(self, key: TeamKey) -> None:
        """Count a request to any route, or raise if its key's bucket for those is empty."""
        self._check(key, _ANY, 1)
        self.spend(key, _ANY, 1)

    def _check(self, key: TeamKey, unit: str, share: float) -> None:
        limit = _limits(key).get(unit)
        if limit and (excess := self._used_now(key, unit) - max(share * limit - 1, 0)) > 0:
            wait_s = math.ceil(60 * excess / limit)
            message = f"The key '{key.name}' is at its limit of {limit:,} {unit} a minute."
            raise RateLimited(f"{message} Try again in {wait_s} s.", wait_s)

    def spend(self, key: TeamKey, unit: str, amount: int) -> None:
        if unit in _limits(key):
            self.spent[key.digest, unit] += amount
            self._take(key, unit, amount)

    def update(self, peers: Mapping[str, Spending], keys: Mapping[str, TeamKey]) -> None:
        """Take what the other ingress replicas have spent since they were last heard of."""
        known = dict(peers) if self._peers is None else self._peers  # what came before our start is unknown
        for peer, spending in peers.items():
            for (digest, unit), amount in (Counter(spending) - Counter(known.get(peer, {}))).items():
                if digest in keys:
                    self._take(keys[digest], unit, amount)
        self._peers = known | dict(peers)

    def _take(self, key: TeamKey, unit: str, amount: int) -> None:
        self._used[key.digest, unit] = self._used_now(key, unit) + amount, time.monotonic()

    def _used_now(self, key: TeamKey, unit: str) -> float:
        used, then = self._used.get((key.digest, unit), (0, 0))
        return max(0, used - (time.monotonic() - then) * _limits(key)[unit] / 60)


def _limits(key: TeamKey) -> dict[str, int]:
    limits = {"requests": key.requests_per_minute, "tokens": key.tokens_per_minute}
    limits[_ANY] = key.requests_per_minute and key.requests_per_minute + OTHER_REQUESTS_PER_MINUTE
    return {unit: limit for unit, limit in limits.items() if limit}
