"""Encoders through HTTP, beside OpenVINO in one process and llama-server, and with many adapters."""

import argparse
import asyncio
import json
import re
import subprocess
from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModel, AutoTokenizer

from app.encoders.micro_batches import normalize
from app.encoders.training.example_files import read_example_files
from app.sources import cache_folder
from benchmarks import report, servers
from benchmarks.contenders import LlamaServer, Setup
from benchmarks.inputs import ENCODER, RANK, Words
from benchmarks.llama_cpp import LlamaCpp
from benchmarks.workloads import Figures
from tests.load import Body, Client, call, closed_loop

MODERNBERT = "answerdotai/ModernBERT-base"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
ADAPTERS = 16
ROUTES = Path(__file__).parents[1] / "demos" / "routes.csv"

Side = Callable[[list[str]], Awaitable[Figures]]  # one contender's figures for some texts


@dataclass(frozen=True)
class Load:
    """Clients that each send their next request as soon as the last is answered."""

    clients: int
    size: int = 1  # the texts in a request
    models: tuple[str, ...] = ("base",)  # taken in turn
    route: str = "embeddings"

    def body(self, index: int, texts: list[str]) -> Body:
        inputs: dict[str, Body] = {
            "embeddings": {"input": texts, "encoding_format": "base64"},
            "rerank": {"query": "Which of these is about trains?", "documents": texts},
            "../classify": {"input": texts},
        }
        return {"model": self.models[index % len(self.models)]} | inputs[self.route]

    async def __call__(self, url: str, texts: list[str]) -> Figures:
        starts = range(0, len(texts), self.size)
        bodies = [self.body(index, texts[start : start + self.size]) for index, start in enumerate(starts)]
        async with Client(url) as client:
            _, seconds = await closed_loop(partial(client.post, self.route), bodies, self.clients)
        return {"texts/s": len(texts) / seconds}


@dataclass(frozen=True)
class Row:
    title: str
    model: dict[str, Any]
    load: Load
    texts: int
    versus: Load | str | None = None  # another load on the same server, or a peer
    tokens: tuple[int, int] = (10, 96)


_MINILM, _MODERN = ({"kind": "embedder", "source": source} for source in (ENCODER, MODERNBERT))
_INT8, _BATCHES = {"quantization": "int8"}, Load(4, 32)
_MIXED = Load(32, models=tuple(f"lora{index}" for index in range(ADAPTERS)))
_ROUTER = {"kind": "router", "source": ENCODER, "examples": str(ROUTES)}
ROWS = [
    Row("MiniLM, batches", _MINILM, _BATCHES, 1024, "OpenVINO"),
    Row("MiniLM, 32 clients of one text against batches", _MINILM, Load(32), 1024, _BATCHES),
    Row("MiniLM, 32 clients over 16 adapters against the base", _MINILM, _MIXED, 1024, Load(32)),
    Row("MiniLM int8, batches", _MINILM | _INT8, _BATCHES, 1024, "OpenVINO"),
    Row("MiniLM int8, one text at a time", _MINILM | _INT8, Load(1), 256, "llama.cpp"),
    Row("ModernBERT, batches", _MODERN, _BATCHES, 128, "OpenVINO"),
    Row("ModernBERT, texts of 2,000 tokens", _MODERN, Load(2), 2, "OpenVINO", (2000, 2000)),
    Row("ModernBERT int8, batches", _MODERN | _INT8, _BATCHES, 128, "OpenVINO"),
    Row("Reranking, batches", {"kind": "reranker", "source": RERANKER}, Load(4, 32, route="rerank"), 1024),
    Row(
        "Classifying, batches",
        {"kind": "reranker", "source": CLASSIFIER},
        Load(4, 32, route="../classify"),
        256,
    ),
    Row("Routing, one text at a time", _ROUTER, Load(1, route="../classify"), 256, tokens=(5, 30)),
]


def main(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--openvino-python", type=Path, metavar="PATH", help="a Python with openvino and nncf")
    add("--llama-server", type=Path, metavar="PATH", help="a natively built llama-server")
    add("--llama-source", type=Path, metavar="DIR", help="its source, for the GGUF converter")
    add("--only", default="", metavar="REGEX", help="run the rows whose titles match")
    add("--repeats", type=int, default=3)
    arguments = servers.parse_with_settings(parser)
    if arguments.llama_server and not arguments.llama_source:
        parser.error("--llama-server needs --llama-source")
    rows = [row for row in ROWS if re.search(arguments.only, row.title)]
    while own := [row for row in rows if row.model == rows[0].model]:
        rows, model = [row for row in rows if row not in own], own[0].model
        if any(row.load is _MIXED for row in own):
            model = model | {"adapters": _random_adapters(model["source"]), "preload": True}
        with servers.roundhouse(servers.application({"base": model})) as server:
            for row in own:
                asyncio.run(_measure(row, server, arguments))


async def _measure(row: Row, server: servers.Server, arguments: argparse.Namespace) -> None:
    """The sides alternate on the same texts, each alone on the machine. Their first turn only warms up."""

    async def alone(side: Side, texts: list[str]) -> Figures:
        with server.suspended():
            return await side(texts)

    with ExitStack() as stack:
        sides: dict[str, Side] = {"Roundhouse": partial(row.load, server.url)}
        if isinstance(row.versus, Load):
            sides["against"] = partial(row.versus, server.url)
        elif row.versus == "OpenVINO" and arguments.openvino_python:
            sides[row.versus] = partial(alone, stack.enter_context(_openvino(arguments.openvino_python, row)))
            sides["Roundhouse"] = partial(_with_cosine, row, server.url)
        elif row.versus == "llama.cpp" and arguments.llama_server:
            peer = LlamaServer(
                LlamaCpp(arguments.llama_server, arguments.llama_source), arguments.llama_server, []
            )
            endpoint = stack.enter_context(peer.serve(Setup(ENCODER, int8=True, slots=1)))
            sides[row.versus] = partial(alone, partial(row.load, endpoint.url))

        results: dict[str, list[Figures]] = {name: [] for name in sides}
        words = Words(row.model["source"], seed=row.title)
        for _ in range(1 + arguments.repeats):
            texts = [words.text(*row.tokens) for _ in range(row.texts)]
            for name, side in sides.items():
                results[name].append(await side(texts))
    print(report.table(row.title, {name: figures[1:] for name, figures in results.items()}), flush=True)


async def _with_cosine(row: Row, url: str, texts: list[str]) -> Figures:
    figures = await row.load(url, texts)
    reply = call(
        "POST", f"{url}/embeddings", json={"model": "base", "input": _sample(row.model["source"])[0]}
    )
    return figures | _error(row.model["source"], [item["embedding"] for item in reply.json()["data"]])


@contextmanager
def _openvino(python: Path, row: Row) -> Iterator[Side]:
    source, script = row.model["source"], Path(__file__).with_name("openvino_encoder.py")
    command = [python, script, _export(source), row.model.get("quantization", "float32")]
    tokenizer = AutoTokenizer.from_pretrained(source)
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def run(texts: list[str]) -> Any:
            assert process.stdout
            print(sorted(tokenizer(texts)["input_ids"], key=len), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        async def side(texts: list[str]) -> Figures:
            return {"texts/s": len(texts) / run(texts)[0]} | _error(source, run(_sample(source)[0])[1])

        run(_sample(source)[0])  # int8 is calibrated on the first texts
        yield side


class _MeanPooled(torch.nn.Module):
    def __init__(self, source: str) -> None:
        super().__init__()
        self.model = AutoModel.from_pretrained(source, dtype=torch.float32)

    def forward(self, ids: torch.Tensor, mask: torch.Tensor) -> Any:
        return (self.model(input_ids=ids, attention_mask=mask).last_hidden_state * mask[..., None]).sum(dim=1)


@cache
@torch.no_grad()
def _sample(source: str) -> tuple[list[str], Any]:
    """Return some real sentences, shortest first, and their vectors from transformers in float32."""
    tokenizer = AutoTokenizer.from_pretrained(source)
    texts = sorted(
        (each.text for each in read_example_files([ROUTES]).training[::8]),
        key=lambda text: len(tokenizer.encode(text)),
    )
    inputs = tokenizer(texts, padding=True, return_tensors="pt")
    return texts, normalize(_MeanPooled(source)(inputs["input_ids"], inputs["attention_mask"]).numpy())


def _error(source: str, vectors: list[list[float]]) -> Figures:
    cosines = np.vecdot(normalize(np.array(vectors)), _sample(source)[1])
    return {"1 - lowest cosine": 1 - float(cosines.min())}


def _export(source: str) -> Path:
    """Return the model with its pooling as an ONNX file. It is made once and kept."""
    if not (path := cache_folder("benchmarks") / f"{Path(source).name}.onnx").exists():
        mask, names = torch.ones(2, 200, dtype=torch.long).tril(190), ["ids", "mask"]
        axes = {name: {0: "batch", 1: "length"} for name in names}
        model, draft = _MeanPooled(source).eval(), path.with_suffix(".part")
        torch.onnx.export(
            model, (mask * 1000, mask), draft, input_names=names, dynamic_axes=axes, dynamo=False
        )
        draft.rename(path)
    return path


def _random_adapters(source: str) -> dict[str, str]:
    """Return rank-16 adapters on all linear layers, by name. They are made once and kept."""
    folders = {name: cache_folder("benchmarks") / source / name for name in _MIXED.models}
    for seed, folder in enumerate(folders.values()):
        if not folder.exists():
            torch.manual_seed(seed)
            config = LoraConfig(
                task_type="FEATURE_EXTRACTION", r=RANK, target_modules="all-linear", init_lora_weights=False
            )
            get_peft_model(AutoModel.from_pretrained(source), config).save_pretrained(str(folder))
    return {name: str(folder) for name, folder in folders.items()}
