"""Trains a router with `roundhouse train-router`, and scores a real server's `/classify` on other rows.

python -m benchmarks.router train.csv val.csv [--fine-tune]
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path
from typing import Any

from app.encoding.examples import Example, read_examples
from benchmarks.servers import application, roundhouse

SOURCE = "sentence-transformers/all-MiniLM-L6-v2"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to train-router.")
    parser.add_argument("train", type=Path)
    parser.add_argument("validation", type=Path)
    parser.add_argument("--source", default=SOURCE)
    parser.add_argument("--out", type=Path, help="keep the router here")
    arguments, options = parser.parse_known_args()
    examples = read_examples(arguments.validation)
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


def score(router: Path, examples: list[Example]) -> None:
    with roundhouse(application({"router": {"kind": "router", "source": str(router)}})) as server:
        url = f"{server.url.removesuffix('/v1')}/classify"
        pairs = [(example.label, _classify(url, example)) for example in examples]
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


def _classify(url: str, example: Example) -> Any:
    body = {
        "model": "router",
        "input": example.text,
        "history": example.history,
        "features": example.features,
    }
    content = json.dumps({key: value for key, value in body.items() if value}).encode()
    request = urllib.request.Request(url, content, {"Content-Type": "application/json"})
    with urllib.request.urlopen(request, timeout=60) as reply:
        return json.load(reply)["data"][0]


if __name__ == "__main__":
    main()
