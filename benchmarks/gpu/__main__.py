"""Checks and times the kernels, generators, images, embedders and routers on random weights.

It exits with 1 if one of them disagrees with its reference or has fallen back from its fast path.
"""

import argparse
import os
import secrets
import sys
import tempfile
from pathlib import Path

from benchmarks.gpu.shapes import REAL, SHAPES


def main(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--shapes", nargs="+", choices=SHAPES, help="default: the real ones, or tiny on the CPU"
    )
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu is only a rehearsal")
    parser.add_argument("--dtype", choices=["auto", "float32", "float16", "bfloat16"], default="auto")
    parser.add_argument(
        "--runtime",
        choices=["triton", "auto"],
        default="triton",
        help="the generator's; on the CPU, triton is interpreted, and auto is quick enough for real shapes",
    )
    parser.add_argument("--seed", type=int, default=secrets.randbits(31), help="default: a new one")
    parser.add_argument("--out", type=Path, metavar="FILE", help="where to save the results as JSON")
    parser.add_argument("--table", type=Path, metavar="FILE", help="where to save the speeds as Markdown")
    arguments = parser.parse_args()
    arguments.shapes = arguments.shapes or (REAL if arguments.device == "cuda" else ["tiny"])
    for file in filter(None, [arguments.out, arguments.table]):
        if file.is_dir() or not file.parent.is_dir():
            parser.error(f"{file} is not a file in a folder that exists")
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(0 if run_suite(arguments, scratch) else 1)


def run_suite(arguments: argparse.Namespace, cache: str) -> bool:
    """Libraries read these variables as they are imported, so the imports come after."""
    os.environ["HF_HUB_OFFLINE"] = "1"
    os.environ.setdefault("ROUNDHOUSE_CACHE", cache)  # what is noted of random weights is of no further use
    if arguments.device == "cpu" and arguments.runtime == "triton":
        if arguments.dtype == "bfloat16":
            sys.exit("Triton's interpreter has no bfloat16. Use --dtype float32 or float16.")
        os.environ["TRITON_INTERPRET"] = "1"

    import torch

    if arguments.device == "cuda" and not torch.cuda.is_available():
        sys.exit(
            f"torch {torch.__version__} finds no CUDA device. To rehearse without one, add --device cpu."
        )

    from benchmarks.gpu import suite

    return suite.run(**vars(arguments))


if __name__ == "__main__":
    main(argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__))
