"""The embedder against sentence-transformers: its vectors in float32, and its speed in the same type."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from sentence_transformers import SentenceTransformer
from transformers import AutoModel

from app.config import EmbedderConfig
from app.encoders.embedder import Embedder
from app.errors import RoundhouseError
from app.messages import EmbedRequest, Target
from benchmarks.gpu.results import Figure, Outputs, Result, agreement, contrast, runs_on
from benchmarks.gpu.setting import Setting
from benchmarks.gpu.timing import rates
from benchmarks.gpu.weights import Encoder

BATCH_SIZES = (32, 128)  # the library's default, and one that keeps a large GPU busier


def examine(fields: dict[str, Any], folder: Path, setting: Setting) -> Iterator[Result]:
    model, work = Encoder.save(folder, AutoModel, fields, setting), setting.work
    config = EmbedderConfig(source=str(folder), **setting.placement)
    embedder = Embedder("embedder", config, folder, setting.threads)
    yield runs_on("embedder", embedder.info.runtime, "packed", embedder.info.warnings)

    embed, draw = partial(_embed, embedder), partial(model.texts, work.texts, work.longest_text)
    library = SentenceTransformer(
        str(folder), device=setting.device.type, model_kwargs={"dtype": torch.float32}
    )
    texts = [model.text(3), model.text(embedder.info.max_length), *draw()]
    expected = library.encode(texts, normalize_embeddings=True)
    yield agreement("embedder: against sentence-transformers", embed(texts), expected, setting.dtype)
    yield contrast("one text's vector against another's", expected[1:], expected[:-1], setting.dtype)

    label = f"embedder: {work.texts} texts of 5 to {work.longest_text} tokens, texts/s"
    yield (ours := Figure(label, rates(work.texts, embed, draw, setting)))
    library.to(setting.dtype)
    best = 0.0
    for size in BATCH_SIZES:
        speeds = rates(work.texts, partial(library.encode, batch_size=size), draw, setting)
        yield (theirs := Figure(f"sentence-transformers, batches of {size}, texts/s", speeds))
        best = max(best, theirs.median)
    yield Figure("embedder: over the best of sentence-transformers", [ours.median / best])


def _embed(embedder: Embedder, texts: list[str]) -> Outputs:
    [outcome] = embedder.encode([EmbedRequest(Target("embedder"), texts)])
    if isinstance(outcome, RoundhouseError):
        raise outcome
    return outcome.vectors
