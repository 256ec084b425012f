"""After long mixed work with disconnects, memory is flat, and every slot and KV block is free."""

import asyncio
import json
import random
import statistics
from collections.abc import Iterator
from contextlib import suppress

import psutil

from tests.load import Body, Outcome, errors, having, open_loop
from tests.scenarios.promises import Figures, judge
from tests.scenarios.rig import Rig, autoscaled, completions, watch
from tests.servers import eventually, title

Memory = dict[str, float]  # MB, by process
_SAMPLES = 120
_ABANDONED = 4000  # the tokens of a stream whose client will not wait for them


async def soak(
    rig: Rig, minutes: float = 20, rate: float = 2, replicas: int = 2, most_growth: float = 0.02
) -> Figures:
    """Growth is from the second quarter's median to the last's. In the first, caches fill."""
    rig.deploy(chat=autoscaled(replicas, replicas), embed=autoscaled(1, 1))
    rig.wait_for(replicas)
    rig.wait_for(1, "embed")
    draws, seconds = random.Random(0), 60 * minutes
    samples: list[tuple[float, Memory]] = []
    misshapen: list[str] = []

    async def send(body: Body) -> Outcome | None:
        """None if the client has hung up."""
        with suppress(TimeoutError):
            async with asyncio.timeout(draws.random() / 2 if body.get("max_tokens") == _ABANDONED else None):
                outcome = await caller.attempt(body)
            if outcome.status == 200 and "guided_json" in body and not _obeys(outcome.text, body):
                misshapen.append(outcome.text)
            return outcome
        return None

    before = set(rig.replicas() + rig.replicas("embed"))
    async with rig.caller() as caller, asyncio.TaskGroup() as tasks:
        watcher = tasks.create_task(watch(lambda: _memory(rig), samples, max(1, seconds / _SAMPLES)))
        results = await open_loop(send, _mixed_work(draws), rate, seconds)
        watcher.cancel()
    with suppress(AssertionError):  # the figures say what is still held
        eventually(lambda: not any(_held(rig).values()), timeout=30, pause=1)

    outcomes, held = [outcome for outcome in results if outcome], _held(rig)
    failures, quarter = errors(outcomes), len(samples) // 4
    early, late = _median(samples[quarter : 2 * quarter]), _median(samples[-quarter:])
    growth = sum(late.values()) / sum(early.values()) - 1
    grower = max(early.keys() & late.keys(), key=lambda process: late[process] - early[process])
    gain = late[grower] - early[grower]
    figures = held | {
        "answers": len(having(outcomes, 200)),
        "disconnects": len(results) - len(outcomes),
        "errors": len(failures),
        "memory in the second quarter, MB": sum(early.values()),
        "memory in the last quarter, MB": sum(late.values()),
        "growth, %": 100 * growth,
        f"most growth, MB ({grower})": gain,
    }
    promises = {
        f"no request fails {set(failures)}": not failures,
        f"every schema is obeyed {misshapen}": not misshapen,
        "no replica restarts": before == set(rig.replicas() + rig.replicas("embed")),
        "every slot and KV block is free": not any(held.values()),
        f"memory grows by at most {most_growth:.0%}": growth <= most_growth,
        # In the sum, a process that shrinks would hide one that leaks.
        "no one process gains that much": gain <= most_growth * sum(early.values()),
    }
    return judge(figures, promises)


def _mixed_work(draws: random.Random) -> Iterator[Body]:
    """No prompt, schema or input comes twice, so any cache without a bound shows."""
    streams = completions(32)
    while True:
        yield next(streams)
        yield next(streams) | {"temperature": 1, "seed": draws.getrandbits(32)}
        yield next(streams) | {"max_tokens": _ABANDONED}
        properties = {f"key{draws.getrandbits(32)}": {"type": "boolean"}}
        schema = {"properties": properties, "required": list(properties), "additionalProperties": False}
        guided = {"guided_json": {"type": "object"} | schema, "ignore_eos": False, "max_tokens": 200}
        yield next(streams) | guided
        yield {"model": "embed", "input": [f"Wagon {draws.random()} has left." for _ in range(4)]}


def _obeys(text: str, body: Body) -> bool:
    with suppress(ValueError):
        types = {key: type(value) for key, value in json.loads(text).items()}
        return types == dict.fromkeys(body["guided_json"]["required"], bool)
    return False


def _held(rig: Rig) -> Figures:
    chat, embed = rig.status("chat"), rig.status("embed")
    return {
        "slots held at the end": chat["running"] + chat["queued"] + embed["running"] + embed["queued"],
        "sequences held at the end": chat["engine"]["running"] + chat["engine"]["waiting"],
        "KV blocks held at the end": chat["engine"]["kv_blocks_used"],
    }


def _memory(rig: Rig) -> Memory:
    """Resident memory that no file backs, which other programs on the machine cannot change."""
    memory = {}
    for process in rig.cluster.processes():
        with suppress(psutil.NoSuchProcess):
            info, name = process.memory_info(), title(process)
            # An actor's title ends with the method that it is running.
            label = name.partition(".")[0].strip() if name.startswith("ray::") else process.name()
            memory[f"{label} {process.pid}"] = (info.rss - info.shared) / 1e6
    return memory


def _median(samples: list[tuple[float, Memory]]) -> Memory:
    processes = {process for _, memory in samples for process in memory}
    return {p: statistics.median(memory.get(p, 0) for _, memory in samples) for p in processes}
