"""Roundhouse against its peers on the same weights and cores, then each feature against its absence."""

import argparse
import asyncio
import re
import shlex
from pathlib import Path

from benchmarks import report
from benchmarks.contenders import Contender, IkLlamaServer, LlamaServer, OpenVino, Roundhouse, Running
from benchmarks.llama_cpp import LlamaCpp
from benchmarks.servers import parse_with_settings
from benchmarks.versus_itself import EXPERIMENTS
from benchmarks.versus_peer import ROWS, compare


def main(parser: argparse.ArgumentParser) -> None:
    peer = parser.add_mutually_exclusive_group()
    peer.add_argument(
        "--llama-server",
        type=Path,
        metavar="PATH",
        help="a natively built llama-server, with llama-quantize beside it",
    )
    peer.add_argument("--url", help=f"{Running.__doc__} Choose the rows that it can serve with --only.")
    parser.add_argument(
        "--llama-source", type=Path, metavar="DIR", help="its source, for the GGUF converters"
    )
    parser.add_argument(
        "--llama-options", type=shlex.split, default=[], metavar="TEXT", help="more flags for it"
    )
    parser.add_argument("--ik-server", type=Path, metavar="PATH", help="ik_llama.cpp's llama-server")
    parser.add_argument("--openvino-python", type=Path, metavar="PATH", help="a Python with openvino-genai")
    parser.add_argument(
        "--only", default="", metavar="REGEX", help="run the rows whose titles match, such as Headline"
    )
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parse_with_settings(parser)
    if arguments.llama_server and not arguments.llama_source:
        parser.error("--llama-server needs --llama-source")
    if (arguments.ik_server or arguments.openvino_python) and not arguments.llama_server:
        parser.error("The other peers need --llama-server, whose tools make their files")
    asyncio.run(measure(arguments))


async def measure(arguments: argparse.Namespace) -> None:
    llama_cpp = LlamaCpp(arguments.llama_server, arguments.llama_source) if arguments.llama_server else None
    contenders: list[Contender] = [Roundhouse(llama_cpp)]
    if llama_cpp:
        contenders.append(LlamaServer(llama_cpp, llama_cpp.server, arguments.llama_options))
    if llama_cpp and arguments.ik_server:
        contenders.append(IkLlamaServer(llama_cpp, arguments.ik_server, []))
    if llama_cpp and arguments.openvino_python:
        contenders.append(OpenVino(llama_cpp, arguments.openvino_python))
    if arguments.url:
        contenders.append(Running(arguments.url))

    rows = [row for row in ROWS if re.search(arguments.only, row.title) and (llama_cpp or not row.setup.gguf)]
    async for row, results in compare(rows, contenders, arguments.repeats):
        print(report.table(row.title, results), flush=True)

    for title, experiment in EXPERIMENTS.items():
        if re.search(arguments.only, title):
            repeats = [figures async for figures in experiment(arguments.repeats)]
            print(report.table(title, {Roundhouse.name: repeats}), flush=True)
