"""What `quantization: int8` costs in quality."""

import math
from collections.abc import AsyncIterator
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from transformers import AutoTokenizer

from app.config import GeneratorConfig
from app.engine.loading import load_base_model
from app.kernels.interface import Span
from app.sources import fetch
from benchmarks.inputs import LARGE, SMALL
from benchmarks.servers import CORES
from benchmarks.workloads import Figures

WINDOW, WINDOWS = 512, 8


async def perplexity(repeats: int) -> AsyncIterator[Figures]:
    """Perplexity on Python's language reference, which every installation has. It is the same each time."""
    figures = {}
    for size, model in {"135M": SMALL, "360M": LARGE}.items():
        tokenizer = AutoTokenizer.from_pretrained(model)
        pages = [tokenizer.encode(text[:4000])[:WINDOW] for text in topics.values()]
        windows = [page for page in pages if len(page) == WINDOW][:WINDOWS]
        exact, rounded = (
            _measure(GeneratorConfig(source=model, quantization=q), windows) for q in (None, "int8")
        )
        figures |= {f"{size} rise, %": 100 * (rounded / exact - 1), f"{size} unquantised": exact}
    yield figures


def _measure(config: GeneratorConfig, windows: list[list[int]]) -> float:
    runner = load_base_model(config, fetch(config.source), CORES).runner
    span, losses = Span(0, WINDOW, range(WINDOW // runner.spec.block_size)), []
    for tokens in windows:
        logits = runner.execute_model(tokens, [span], list(range(WINDOW - 1))).result()
        losses.append(float(F.cross_entropy(torch.from_numpy(logits), torch.tensor(tokens[1:]))))
    return math.exp(sum(losses) / len(losses))
