"""Trains a router with `roundhouse train-router`, and scores a real server's `/classify` on other rows."""

import argparse
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

from app.encoders.router.examples import LabelledText
from app.encoders.training.example_files import read_example_files
from benchmarks.servers import application, roundhouse
from tests.load import call

SOURCE = "sentence-transformers/all-MiniLM-L6-v2"
BATCH = 64


def main(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Other options go to train-router."
    parser.add_argument("train", type=Path)
    parser.add_argument("validation", type=Path)
    parser.add_argument("--source", default=SOURCE)
    parser.add_argument("--out", type=Path, help="keep the router here")
    arguments, options = parser.parse_known_args()
    examples = read_example_files([arguments.validation]).training
    with tempfile.TemporaryDirectory() as scratch:
        out = (arguments.out or Path(scratch)).absolute()
        train([str(arguments.train), "--source", arguments.source, "--out", str(out), *options])
        score(out, examples)


def train(arguments: list[str]) -> None:
    began = time.perf_counter()
    subprocess.run([Path(sys.executable).with_name("roundhouse"), "train-router", *arguments], check=True)
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    wall, cpu = time.perf_counter() - began, usage.ru_utime + usage.ru_stime
    print(f"\nTraining took {wall:.0f} s, and {cpu:.0f} s of CPU.", flush=True)


def score(router: Path, examples: list[LabelledText]) -> None:
    with roundhouse(application({"router": {"kind": "router", "source": str(router)}})) as server:
        url = f"{server.url.removesuffix('/v1')}/classify"
        pairs = [pair for batch in _batches(examples) for pair in _classify(url, batch)]
    in_scope = [(label, decision) for label, decision in pairs if label]
    figures = {
        "In-scope accuracy (a rejected row is wrong)": [
            d["confident"] and d["label"] == x for x, d in in_scope
        ],
        "In-scope accuracy with no threshold": [decision["label"] == label for label, decision in in_scope],
        "In-scope rejected": [not decision["confident"] for _, decision in in_scope],
        "Out-of-scope recall": [not decision["confident"] for label, decision in pairs if not label],
    }
    for name, flags in figures.items():
        if flags:
            print(f"{name:45}{sum(flags) / len(flags):7.2%}  ({sum(flags)} of {len(flags)})")


def _batches(examples: list[LabelledText]) -> Iterator[list[LabelledText]]:
    """Group the examples into requests, each of which has one history and one set of features."""
    for _, group in groupby(examples, key=lambda example: (example.history, example.features)):
        alike = list(group)
        yield from (alike[start : start + BATCH] for start in range(0, len(alike), BATCH))


def _classify(url: str, batch: list[LabelledText]) -> list[tuple[str, Any]]:
    """Return each example's true label with the server's decision."""
    context = {"history": batch[0].history, "features": batch[0].features}
    body = {"model": "router", "input": [example.text for example in batch]} | context
    decisions = call("POST", url, json=body).json()["data"]
    return list(zip([example.label for example in batch], decisions, strict=True))
