"""Decides which admitted requests go on to a deployment, so that its slots are shared fairly."""

import asyncio
import itertools
import math
import time
from collections import Counter
from dataclasses import dataclass, field

# One adapter may dispatch this many requests for each of the deployment's slots. Ray's queue is first come,
# first served, so the rest of a flood waits here, and another adapter's request is never far from the front.
FAIR_SHARE = 1.5
PAUSE_AFTER_S = 1.0  # how long a request waits for a slot before a key with more than its share gives one up
# For so long after a request with a priority, all requests wait here for a slot, so that they can be sorted.
_PRIORITY_MEMORY_S = 300
_BATCH_SHARE = 0.25  # of the free slots, while there are live requests: a larger batch makes slower steps
_LIVE_MEMORY_S = 2.0  # so that batches do not fill the gap between one client's requests

_arrivals = itertools.count()


@dataclass(eq=False)
class Ticket:
    """One request's claim on a slot."""

    model: str | None = None  # None where the deployment serves only one
    limit: float = math.inf  # the model's `max_concurrent_requests` on this ingress replica
    priority: int = 0  # lower is sooner
    key: str | None = None  # who sent it, if the server has team keys
    is_batch: bool = False
    arrival: int = field(default_factory=_arrivals.__next__)
    dispatched: asyncio.Event = field(default_factory=asyncio.Event)  # set while it may be with Ray


class Dispatcher:
    """Holds one ingress replica's tickets for one deployment, and dispatches each when it has room.

    With team keys, every key that has requests gets an equal share of the slots, and may take more while they
    are free. Without, requests go to Ray's queue at once, where the autoscaler sees them, up to each
    model's `FAIR_SHARE`. A batch's lines get only slots that no live request wants.
    """

    def __init__(self) -> None:
        self._slots = 1.0  # this ingress replica's share
        self._ingress_replicas, self._live_elsewhere = 1, 0
        self._held: set[Ticket] = set()
        self._unstarted: dict[Ticket, float] = {}  # the live ones in Ray's queue, and since when
        self._live_by_key = Counter[str | None]()  # held or dispatched
        # The dispatched tickets, by whether they are of a batch and then by key or model.
        self._by_key = {False: Counter[str | None](), True: Counter[str | None]()}
        self._by_model = {False: Counter[str | None](), True: Counter[str | None]()}
        self._prioritize_until = self._live_until = 0.0

    @property
    def live_dispatched(self) -> int:
        return self._by_model[False].total()

    def update(self, slots: int, ingress_replicas: int, live_elsewhere: int) -> None:
        """Take the deployment's number of slots, and what is known of the other ingress replicas."""
        self._slots = slots / ingress_replicas
        self._ingress_replicas, self._live_elsewhere = ingress_replicas, live_elsewhere
        self._dispatch()

    def add(self, ticket: Ticket) -> None:
        if ticket.priority and not ticket.is_batch:
            self._prioritize_until = time.monotonic() + _PRIORITY_MEMORY_S
        self._live_by_key += {ticket.key: not ticket.is_batch}
        self._held.add(ticket)
        self._dispatch()

    def mark_started(self, ticket: Ticket) -> None:
        self._unstarted.pop(ticket, None)

    def remove(self, ticket: Ticket) -> None:
        self._take_back(ticket)
        self._held.remove(ticket)
        if not ticket.is_batch:
            self._live_by_key -= {ticket.key: 1}
            self._live_until = time.monotonic() + _LIVE_MEMORY_S
        self._dispatch()

    def pause_if_needed(self, ticket: Ticket) -> bool:
        """Take a running request's slot back if another has a better claim, and return whether it was."""
        if ticket.is_batch:
            is_needed = self._batch_room(ticket) < 0
        else:
            is_needed = ticket.key is not None and self._is_starving_another(ticket.key)
        if is_needed:
            self._take_back(ticket)
        return is_needed

    def _take_back(self, ticket: Ticket) -> None:
        if ticket.dispatched.is_set():
            ticket.dispatched.clear()
            self._by_key[ticket.is_batch] -= {ticket.key: 1}
            self._by_model[ticket.is_batch] -= {ticket.model: 1}
            self._unstarted.pop(ticket, None)
            self._held.add(ticket)

    def _dispatch(self) -> None:
        while ticket := min(filter(self._has_room, self._held), key=self._order, default=None):
            self._held.remove(ticket)
            self._by_key[ticket.is_batch][ticket.key] += 1
            self._by_model[ticket.is_batch][ticket.model] += 1
            if not ticket.is_batch:
                self._unstarted[ticket] = time.monotonic()
            ticket.dispatched.set()

    def _order(self, ticket: Ticket) -> tuple[int, ...]:
        """Live requests come first, and among them the key and the model with the fewest slots."""
        by_key, by_model = self._by_key[ticket.is_batch], self._by_model[ticket.is_batch]
        return ticket.is_batch, by_key[ticket.key], ticket.priority, by_model[ticket.model], ticket.arrival

    def _has_room(self, ticket: Ticket) -> bool:
        if ticket.is_batch:
            return self._batch_room(ticket) > 0
        of_model = self._by_model[False][ticket.model]
        if of_model >= ticket.limit:
            return False
        if self.live_dispatched < self._slots:
            return True
        if ticket.key is not None:
            return self._by_key[False][ticket.key] < self._key_share
        if time.monotonic() < self._prioritize_until:
            return False
        return ticket.model is None or of_model < math.ceil(FAIR_SHARE * self._slots)

    @property
    def _key_share(self) -> int:
        return math.ceil(self._slots / len(self._live_by_key))

    def _is_starving_another(self, key: str) -> bool:
        if self.live_dispatched <= math.ceil(self._slots) or self._by_key[False][key] <= self._key_share:
            return False
        long_ago = time.monotonic() - PAUSE_AFTER_S
        return any(ticket.key != key and since <= long_ago for ticket, since in self._unstarted.items())

    def _batch_room(self, ticket: Ticket) -> float:
        """How many more lines like this one may run. It is negative if some must give up their slots."""
        live = self._live_by_key.total()
        if live or self._live_elsewhere or time.monotonic() < self._live_until:
            free = self._slots - max(live, (live + self._live_elsewhere) / self._ingress_replicas)
            allowed = math.ceil(_BATCH_SHARE * max(0, free))
        else:
            allowed = max(1, math.ceil(self._slots) - 1)  # the next live request finds a slot free
        of_model = sum(counts[ticket.model] for counts in self._by_model.values())
        return min(allowed - self._by_model[True].total(), ticket.limit - of_model)
