"""Streams and adapter replacements on both workers, and the check of what came back."""

import asyncio
import itertools
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from benchmarks.hosts.cluster import HostCluster, url_of
from benchmarks.hosts.network import Host
from tests.load import Client, Outcome, RequestFailed
from tests.scenarios.promises import Figures
from tests.scenarios.rig import completions

_TOKENS = 200
_PAUSE_S = 0.5  # between one client's requests, so that the cores also have time for repairs


class Attempt(NamedTuple):
    host: Host
    body: int  # an index into `Traffic.bodies`
    outcome: Outcome


@dataclass
class Replacement:
    """One call that puts another version of the adapter `live` in place."""

    fingerprint: str
    sent: float
    acknowledged: float | None = None


class Traffic:
    """Greedy and seeded streams for the base model and for `live`, which is replaced every second or two."""

    def __init__(self, cluster: HostCluster) -> None:
        prompts = itertools.islice(completions(_TOKENS), 6)
        self.bodies = [
            body
            | {"model": "live" if index % 3 else "chat"}
            | ({"temperature": 1, "seed": index} if index % 2 else {})
            for index, body in enumerate(prompts)
        ]
        self.attempts: list[Attempt] = []
        self.registered: list[str] = []
        self._cluster = cluster
        self._versions: dict[str, str] = {}  # the folder of each fingerprint
        self._references: dict[tuple[str, int], str] = {}  # the text for each fingerprint and body
        self._replacements: list[Replacement] = []

    async def record_references(self) -> None:
        host = self._cluster.workers[0]
        async with Client(f"{url_of(host)}/v1") as caller:
            for folder in map(str, self._cluster.adapters):
                self._versions[fingerprint := await self._load_adapter(host, "live", folder)] = folder
                for index, body in enumerate(self.bodies):
                    stream = await caller.stream(body)
                    self._references[stream.fingerprint, index] = stream.text
        self._replacements.append(Replacement(fingerprint, 0, 0))
        assert len(set(self._references.values())) == len(self._references)

    async def stream(self, host: Host, stop: asyncio.Event, pause_s: float = _PAUSE_S) -> None:
        async with Client(f"{url_of(host)}/v1") as caller:
            for index, body in itertools.cycle(enumerate(self.bodies)):
                if stop.is_set():
                    return
                self.attempts.append(Attempt(host, index, await caller.attempt(body)))
                await asyncio.sleep(pause_s)

    async def change_adapters(self, stop: asyncio.Event) -> None:
        """Replace `live`, and register a new name, on each worker in turn."""
        turns = zip(
            itertools.count(), itertools.cycle(self._cluster.workers), itertools.cycle(self._versions)
        )
        for number, host, fingerprint in turns:
            if stop.is_set():
                return
            self._replacements.append(replacement := Replacement(fingerprint, time.perf_counter()))
            with suppress(RequestFailed):
                await self._load_adapter(host, "live", self._versions[fingerprint])
                replacement.acknowledged = time.perf_counter()
                await self._load_adapter(host, name := f"added{number}", self._versions[fingerprint])
                self.registered.append(name)
            await asyncio.sleep(1)

    def count(self, ingress_outages: list[tuple[Host, float, float]]) -> tuple[Figures, Counter[str]]:
        """Return the counts of what became of the streams, and the errors of those that broke."""

        def lost_its_ingress(each: Attempt) -> bool:
            sent, ended = each.outcome.sent, each.outcome.ended
            return any(h is each.host and sent < end and start < ended for h, start, end in ingress_outages)

        sent = [each for each in self.attempts if "ClientConnectorError" not in each.outcome.text]
        answered = [each for each in sent if each.outcome.status == 200]
        failed = [each for each in sent if each.outcome.status != 200]
        broken = Counter(each.outcome.text[:200] for each in failed if not lost_its_ingress(each))
        outdated = [each for each in answered if self._is_outdated(each)]
        return {
            "streams answered": len(answered),
            "  with other text than their fingerprint's": sum(
                each.outcome.text != self._references.get((each.outcome.fingerprint, each.body))
                for each in answered
            ),
            "  by a version that had been replaced": len(outdated),
            "    of those, on an ingress that was cut off": sum(map(lost_its_ingress, outdated)),
            "streams that ended with their ingress": len(failed) - broken.total(),
            "streams broken otherwise": broken.total(),
            "connections refused, as the ingress was down": len(self.attempts) - len(sent),
            "slowest stream, s": max(each.outcome.seconds for each in answered),
            "replacements acknowledged": sum(bool(each.acknowledged) for each in self._replacements),
            "names registered": len(self.registered),
        }, broken

    def _is_outdated(self, attempt: Attempt) -> bool:
        """Whether the version that answered had been replaced before the request was sent."""
        outcome = attempt.outcome
        if self.bodies[attempt.body]["model"] != "live":
            return False
        latest = max(
            r.sent for r in self._replacements if r.acknowledged is not None and r.acknowledged < outcome.sent
        )
        return all(
            r.fingerprint != outcome.fingerprint
            for r in self._replacements
            if latest <= r.sent < outcome.ended
        )

    async def _load_adapter(self, host: Host, name: str, folder: str) -> str:
        return await asyncio.to_thread(self._cluster.load_adapter, host, name, folder)
