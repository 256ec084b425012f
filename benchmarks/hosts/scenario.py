"""Scales a model across three hosts, and then harms the cluster at random under load. It needs root."""

import argparse
import asyncio
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.hosts import live, push
from benchmarks.hosts.cluster import HostCluster, write_files
from benchmarks.hosts.faults import Faults
from benchmarks.hosts.network import add_bridge, run_isolated
from benchmarks.hosts.traffic import Traffic
from tests.scenarios.promises import BrokenPromise, Figures, describe, judge
from tests.scenarios.rig import autoscaled


@asynccontextmanager
async def _running(*clients: Callable[[asyncio.Event], Coroutine[Any, Any, None]]) -> AsyncIterator[None]:
    stop = asyncio.Event()
    async with asyncio.TaskGroup() as tasks:
        for client in clients:
            tasks.create_task(client(stop))
        yield
        stop.set()


async def _timed(work: Callable[[], None]) -> float:
    began = time.perf_counter()
    await asyncio.to_thread(work)
    return time.perf_counter() - began


async def scale(cluster: HostCluster, traffic: Traffic) -> Figures:
    async with _running(*(partial(traffic.stream, host, pause_s=0) for host in cluster.workers * 3)):
        up = await _timed(lambda: cluster.wait_until_whole(2))
        hosts = {host for host, _ in cluster.replicas("chat")}
    down = await _timed(lambda: cluster.wait_until_whole(1))
    return {
        "seconds from 1 replica to 2": up,
        "hosts with a replica then": len(hosts),
        "seconds back to 1": down,
    }


async def harm(cluster: HostCluster, traffic: Traffic, faults: Faults, count: int) -> Figures:
    seconds = defaultdict[str, list[float]](list)
    async with _running(
        traffic.change_adapters, *(partial(traffic.stream, host) for host in cluster.workers * 2)
    ):
        with suppress(AssertionError):  # a wait ran out, and the counts so far help to find out why
            for number, fault in enumerate(faults.schedule(count), 1):
                print(f"{time.strftime('%X')} {number} {fault.__name__}", file=sys.stderr, flush=True)
                seconds[fault.__name__].append(await _timed(fault))
                await asyncio.sleep(0.5)
            await asyncio.to_thread(cluster.wait_until_whole)
    figures: Figures = {"faults": sum(map(len, seconds.values()))}
    figures |= {f"{name}, times": len(values) for name, values in sorted(seconds.items())}
    long = seconds.keys() & {"hang_replica", "partition", "lose_node", "lose_head"}
    return figures | {
        f"{name}, median seconds until whole": statistics.median(seconds[name]) for name in sorted(long)
    }


async def scenario(cluster: HostCluster, count: int, seed: int) -> Figures:
    for host in cluster.hosts:
        cluster.start(host)
    cluster.deploy(autoscaled(1, 2))
    cluster.wait_until_whole(1)
    traffic, faults = Traffic(cluster), Faults(cluster, seed)
    await traffic.record_references()
    figures = await scale(cluster, traffic)
    cluster.deploy(autoscaled(2, 2))
    figures |= await harm(cluster, traffic, faults, count)

    await asyncio.sleep(3)  # for each ingress to poll the registry
    replies = filter(None, (cluster.get(host, "/v1/models") for host in cluster.workers))
    listed = [{model["id"] for model in reply["data"]} for reply in replies] or [set()]
    counts, broken = traffic.count(faults.ingress_outages)
    figures |= counts | {"names lost": len(set(traffic.registered) - set.intersection(*listed))}
    figures["idle processes that Ray left behind"] = cluster.count_unstarted()
    promises = {
        "the cluster recovers from every fault": figures["faults"] == count and cluster.is_whole(),
        "every text is its fingerprint's": not counts["  with other text than their fingerprint's"],
        "only a cut-off ingress serves a replaced version": (
            counts["  by a version that had been replaced"]
            == counts["    of those, on an ingress that was cut off"]
        ),
        "no registration is lost": not figures["names lost"],
        f"no stream breaks while its ingress lives {dict(broken)}": not broken,
    }
    return judge(figures, promises)


def main(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--faults", type=int, default=200, help="default: %(default)s")
    parser.add_argument("--push", action="store_true", help="push adapters to hosts that share no state")
    parser.add_argument("--live", action="store_true", help="change models while they serve")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--folder", type=Path, help="a short path in which to keep the hosts' files and logs")
    parser.add_argument("--inside", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.inside:
        add_bridge()
        cluster = HostCluster(arguments.inside)
        try:
            if arguments.push or arguments.live:
                print(describe((push if arguments.push else live).scenario(cluster)))
            else:
                print(describe(asyncio.run(scenario(cluster, arguments.faults, arguments.seed))))
        except BrokenPromise as broken:
            sys.exit(str(broken))
    else:
        with tempfile.TemporaryDirectory(prefix="rh", dir="/tmp") as temporary:
            write_files(folder := arguments.folder or Path(temporary))
            sys.exit(run_isolated([*sys.orig_argv, f"--inside={folder}"]))
