"""Replicas of a generator are killed under load, and then a node: no stream is broken or changed."""

import asyncio
import itertools
from collections.abc import Callable

import psutil

from tests.load import Body, Client, Outcome, closed_loop, errors, latency
from tests.scenarios.promises import Figures, judge
from tests.scenarios.rig import Rig, completions, first_to_work

_CLIENTS = 6
_WORK_S = (0.06, 0.09, 0.12, 0.15, 0.18)  # the CPU time before each kill, to cut streams at different tokens


async def kills(rig: Rig, times: int, replicas: int, tokens: int = 200) -> Figures:
    """Each round sends the same requests, and kills one replica or node while they run.

    Replicas are slow to start, so replacements are waited for only when one replica is left.
    """
    rig.serve(replicas)
    greedy = list(itertools.islice(completions(tokens), _CLIENTS))
    seeded = [body | {"temperature": 1, "seed": seed} for seed, body in enumerate(greedy)]
    bodies = [body for pair in zip(greedy, seeded, strict=True) for body in pair]

    def lose_node(replica: psutil.Process) -> None:
        rig.cluster.kill(rig.node_of(replica))

    streams: list[tuple[int, Outcome]] = []
    resumed: list[float] = []
    living = rig.replicas()
    async with rig.caller() as caller:
        references = [(await caller.stream(body)).text for body in bodies]  # alone, and undisturbed
        blows = [psutil.Process.kill] * times + [lose_node]
        for blow, work_s in zip(blows, itertools.cycle(_WORK_S)):
            if len(living) < 2:
                rig.wait_for(replicas)
                living = rig.replicas()
            before = rig.total("failovers")
            streams += await _round(caller, bodies, living, blow, work_s)
            resumed.append(rig.total("failovers") - before)
            living = [replica for replica in rig.replicas() if replica in living]
    rig.cluster.add_worker()

    outcomes = [outcome for _, outcome in streams]
    failures = errors(outcomes)
    changed = [bodies[i] for i, each in streams if each.status == 200 and each.text != references[i]]
    figures = {
        "replicas killed": times,
        "nodes lost": 1,
        "streams": len(streams),
        "streams resumed after a kill": sum(resumed[:-1]),
        "streams resumed after the node's loss": resumed[-1],
        "streams broken": len(failures),
        "greedy streams changed": sum(body in greedy for body in changed),
        "seeded streams changed": sum(body in seeded for body in changed),
        "median stream, s": latency(outcomes, 50),
        "slowest stream, s": latency(outcomes, 100),
    }
    promises = {
        "the references differ from each other": len(set(references)) == len(bodies),
        f"every blow cuts a stream {resumed}": all(resumed),
        f"no stream is broken {set(failures)}": not failures,
        "no stream is changed": not changed,
    }
    return judge(figures, promises)


async def _round(
    caller: Client,
    bodies: list[Body],
    replicas: list[psutil.Process],
    blow: Callable[[psutil.Process], None],
    work_s: float,
) -> list[tuple[int, Outcome]]:
    """There are more requests than clients, so some arrive while Serve still believes in the dead replica."""

    async def send(body: Body) -> tuple[int, Outcome]:
        return bodies.index(body), await caller.attempt(body)

    (streams, _), _ = await asyncio.gather(
        closed_loop(send, bodies, _CLIENTS), asyncio.to_thread(lambda: blow(first_to_work(replicas, work_s)))
    )
    return streams
