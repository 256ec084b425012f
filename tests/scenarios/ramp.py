"""Load takes a generator from one replica to several and back, with no error but 429."""

import asyncio
import time
from collections.abc import Iterator
from pathlib import Path

from tests.load import Body, Client, Outcome, errors, having, latency
from tests.scenarios.promises import Figures, judge
from tests.scenarios.rig import Rig, autoscaled, completions, watch

_SLOTS = 4  # of a replica, and the autoscaler's target
_QUEUE = 2  # so short that each step up is refused some requests until its replica is there
_RETRY_S = 1


class _Crowd:
    """Clients that each send a request as soon as their last is answered."""

    def __init__(self, caller: Client, bodies: Iterator[Body]) -> None:
        self.outcomes: list[Outcome] = []
        self._caller, self._bodies = caller, bodies
        self._clients: list[asyncio.Task[None]] = []

    def __len__(self) -> int:
        return len(self._clients)

    async def resize(self, size: int) -> None:
        """A client that leaves reads its stream to the end first."""
        self._clients, leaving = self._clients[:size], self._clients[size:]
        self._clients += [asyncio.create_task(self._client()) for _ in range(size - len(self))]
        await asyncio.gather(*leaving)

    async def _client(self) -> None:
        while asyncio.current_task() in self._clients:
            self.outcomes.append(outcome := await self._caller.attempt(next(self._bodies)))
            if outcome.status != 200:
                await asyncio.sleep(_RETRY_S)


async def ramp(
    rig: Rig, replicas: int = 3, hold_s: float = 20, tokens: int = 256, plot: Path | None = None
) -> Figures:
    """Each step has the clients for one replica more or fewer, and lasts `hold_s` once Serve follows."""
    limits = {"max_ongoing_requests": _SLOTS, "max_queued_requests": _QUEUE}
    rig.deploy(chat=autoscaled(1, replicas, target=_SLOTS) | limits)
    rig.wait_for(1)
    figures: Figures = {}
    samples: list[tuple[float, tuple[int, int]]] = []
    async with rig.caller() as caller, asyncio.TaskGroup() as tasks:
        crowd, before = _Crowd(caller, completions(tokens)), 1
        watcher = tasks.create_task(watch(lambda: (len(crowd), rig.status()["replicas"]), samples, 1))
        for wanted in [*range(1, replicas), *range(replicas, 0, -1)]:
            began = time.perf_counter()
            await crowd.resize(wanted * _SLOTS - 1)
            await asyncio.to_thread(rig.wait_for, wanted)
            if wanted != before:
                figures[f"seconds from {before} to {wanted}"] = time.perf_counter() - began
            before = wanted
            await asyncio.sleep(hold_s)
        await crowd.resize(0)
        watcher.cancel()

    if plot:
        from tests.scenarios.plots import plot_ramp  # matplotlib is optional

        plot_ramp(samples, crowd.outcomes, plot)
    answers, failures = having(crowd.outcomes, 200), errors(crowd.outcomes, 429)
    figures |= {
        "most replicas": max(count for _, (_, count) in samples),
        "answers": len(answers),
        "refused with 429": len(having(crowd.outcomes, 429)),
        "other errors": len(failures),
        "median answer, s": latency(answers, 50),
        "99th percentile answer, s": latency(answers, 99),
    }
    return judge(figures, {f"no error but 429 {set(failures)}": not failures})
