"""The embedder and its adapters against sentence-transformers: vectors in float32, and speed."""

import asyncio
from collections.abc import Iterator
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sentence_transformers import SentenceTransformer
from transformers import AutoModel

from app.config import EmbedderConfig
from app.encoders.embedder import Embedder
from app.errors import RoundhouseError
from app.messages import AdapterFiles, EmbedRequest, Target
from app.sources.adapter_files import adapter_digest
from benchmarks.gpu.results import Figure, Outputs, Result, agreement, contrast, runs_on
from benchmarks.gpu.setting import Setting
from benchmarks.gpu.timing import rates
from benchmarks.gpu.weights import Encoder

BATCH_SIZES = (32, 128)  # the library's default, and one that keeps a large GPU busier
ADAPTERS, TARGETS = 8, ("query", "key", "value", "dense")


def examine(fields: dict[str, Any], folder: Path, setting: Setting) -> Iterator[Result]:
    model, work = Encoder.save(folder, AutoModel, fields, setting), setting.work
    config = EmbedderConfig(source=str(folder), **setting.placement)
    embedder = Embedder("embedder", config, folder, setting.threads)
    yield runs_on("embedder", embedder.info.runtime, "packed", embedder.info.warnings)

    embed, draw = partial(_embed, embedder), partial(model.texts, work.texts, work.longest_text)
    library = _library(model)
    texts = [model.text(3), model.text(embedder.info.max_length), *draw()]
    expected = library.encode(texts, normalize_embeddings=True)
    yield agreement("embedder: against sentence-transformers", embed(texts), expected, setting.dtype)
    yield contrast("one text's vector against another's", expected[1:], expected[:-1], setting.dtype)

    label = f"embedder: {work.texts} texts of 5 to {work.longest_text} tokens, texts/s"
    yield (ours := Figure(label, rates(work.texts, embed, draw, setting), column="Texts/s"))
    yield from _adapters(model, embedder)
    library.to(setting.dtype)
    best = 0.0
    for size in BATCH_SIZES:
        speeds = rates(work.texts, partial(library.encode, batch_size=size), draw, setting)
        yield (theirs := Figure(f"sentence-transformers, batches of {size}, texts/s", speeds))
        best = max(best, theirs.median)
    yield Figure("embedder: over the best of sentence-transformers", [ours.median / best])


def _adapters(model: Encoder, embedder: Embedder) -> Iterator[Result]:
    """Check and time batches that mix adapters of several ranks."""
    setting, work, files = model.setting, model.setting.work, []
    for index in range(ADAPTERS):
        model.save_adapter(name := f"lora{index}", 4 * (1 + index % 4), TARGETS)
        files.append(
            AdapterFiles("embedder", str(model.adapter(name)), None, adapter_digest(model.adapter(name)))
        )
    loaded = asyncio.run(embedder.load_adapters(files))

    def requests(adapters: list[AdapterFiles | None], groups: list[list[str]]) -> list[EmbedRequest]:
        return [
            EmbedRequest(Target("embedder", None, own), texts) for own, texts in zip(cycle(adapters), groups)
        ]

    checked, texts = [None, files[0], files[-1]], model.texts(8, work.longest_text)
    expected = [_library(model, each).encode(texts, normalize_embeddings=True) for each in checked]
    ours = _vectors(embedder.encode(requests(checked, [texts] * len(checked)), loaded))
    yield agreement("embedder: mixed adapters, against PEFT", ours, np.concatenate(expected), setting.dtype)
    yield contrast("an adapter's vectors against the base model's", expected[1], expected[0], setting.dtype)

    def draw() -> list[EmbedRequest]:
        return requests([*files], [model.texts(work.texts // ADAPTERS, work.longest_text) for _ in files])

    speeds = rates(work.texts, lambda batch: _vectors(embedder.encode(batch, loaded)), draw, setting)
    yield Figure(
        f"embedder: the same over {ADAPTERS} adapters, texts/s", speeds, column=f"Over {ADAPTERS} adapters"
    )


def _library(model: Encoder, adapter: AdapterFiles | None = None) -> SentenceTransformer:
    device = model.setting.device.type
    library = SentenceTransformer(str(model.folder), device=device, model_kwargs={"dtype": torch.float32})
    if adapter:
        library.load_adapter(adapter.source)
    return library


def _embed(embedder: Embedder, texts: list[str]) -> Outputs:
    return _vectors(embedder.encode([EmbedRequest(Target("embedder"), texts)]))


def _vectors(outcomes: list[Any]) -> Outputs:
    for outcome in outcomes:
        if isinstance(outcome, RoundhouseError):
            raise outcome
    return np.concatenate([outcome.vectors for outcome in outcomes])
