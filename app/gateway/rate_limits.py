"""Each team key's limits on requests and tokens a minute."""

import math
import time
from collections import Counter
from collections.abc import Mapping

from app.errors import RateLimited
from app.registry.catalog import TeamKey
from app.registry.state import Spending

_BATCH_RESERVE = 0.5  # a batch leaves this share of a limit to its key's live requests


class RateLimiter:
    """A token bucket for each limit of each key, which holds a minute's worth and refills evenly.

    Every ingress replica has whole buckets, and takes from them what the others report having spent. Tokens
    are known only as they are used, so that bucket can go into debt.
    """

    def __init__(self) -> None:
        self.spent = Counter[tuple[str, str]]()  # here, since the start
        self._used: dict[
            tuple[str, str], tuple[float, float]
        ] = {}  # how far each bucket was from full, and when
        self._peers: dict[str, Spending] | None = None

    def admit(self, key: TeamKey, is_batch: bool) -> None:
        """Count a request, or raise if one of its key's buckets is empty."""
        for unit, limit in _limits(key).items():
            room = limit * (1 - _BATCH_RESERVE * is_batch)
            if (excess := self._used_now(key, unit) - max(room - 1, 0)) > 0:
                wait_s = math.ceil(60 * excess / limit)
                message = f"The key '{key.name}' is at its limit of {limit:,} {unit} a minute."
                raise RateLimited(f"{message} Try again in {wait_s} s.", wait_s)
        self.spend(key, "requests", 1)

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
    return {unit: limit for unit, limit in limits.items() if limit}
