"""One decision by DistilBERT at 32 tokens, on ONNX Runtime and eagerly, in alternation and with no server."""

import argparse
import statistics
import time

from app.config import RouterConfig
from app.encoders.classifier import Classifier
from app.messages import ClassifyRequest, Target
from app.sources import fetch
from benchmarks.servers import CORES

SOURCE = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
TOKENS = 32
REQUEST = ClassifyRequest(Target("router"), ["a fine cast in a dull story " * TOKENS], truncate=True)
ROUNDS, CALLS = 20, 10


def main(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--threads", type=int, default=CORES)
    threads = parser.parse_args().threads
    routers = {runtime: _load(runtime, threads) for runtime in ("eager", "onnx")}
    rounds = [{runtime: _milliseconds(router) for runtime, router in routers.items()} for _ in range(ROUNDS)]
    figures = {f"{runtime}, ms": [times[runtime] for times in rounds] for runtime in routers}
    figures["eager / onnx"] = [times["eager"] / times["onnx"] for times in rounds]
    print(f"Threads: {threads}. Median and range of {ROUNDS} rounds, each the median of {CALLS} calls.")
    for name, values in figures.items():
        print(f"{name:14}{statistics.median(values):6.2f} ({min(values):.2f} to {max(values):.2f})")


def _load(runtime: str, threads: int) -> Classifier:
    config = RouterConfig(source=SOURCE, device="cpu", runtime=runtime, buckets=[TOKENS])
    router = Classifier("router", config, fetch(SOURCE), threads)
    if router.info.runtime != runtime:
        raise RuntimeError(router.info.warnings)
    return router


def _milliseconds(router: Classifier) -> float:
    times = []
    for _ in range(CALLS):
        began = time.perf_counter()
        router.classify(REQUEST)
        times.append(1000 * (time.perf_counter() - began))
    return statistics.median(times)
