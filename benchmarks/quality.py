"""What each way of rounding costs: perplexity, and KL divergence from a reference.

The text is Python's language reference, which every installation has. The figures are the same in each run.
"""

import argparse
import math
from collections.abc import Iterator
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.nn.functional as F
from transformers import AutoTokenizer

from app.config import GeneratorConfig
from app.engine.loading import load_base_model
from app.kernels.interface import Span
from app.kernels.memory import weight_nbytes
from app.models.interface import ModelInput
from app.sources import fetch
from benchmarks.servers import CORES

WINDOW = 512
Settings = dict[str, Any]


def comparisons(model: str, files: list[str]) -> Iterator[tuple[str, Settings, list[Settings]]]:
    """Yield each reference with its title, and the changes to its settings that are measured against it."""
    kv_caches, exact = [{"kv_cache_dtype": dtype} for dtype in ("float16", "int8")], {"arithmetic": "exact"}
    weights = [{"quantization": kind} for kind in ("int8", "int4")] + [{"source": file} for file in files]
    yield "its 16-bit weights under `exact`", {"source": model} | exact, kv_caches + weights
    for settings in [{}, *weights]:
        yield f"{settings} under `exact`", {"source": model} | exact | settings, [{"arithmetic": "fast"}]


def log_probabilities(settings: Settings, windows: list[list[int]]) -> tuple[torch.Tensor, int]:
    """Return `[tokens, vocabulary]`, and the bytes of the weights."""
    config = GeneratorConfig(**settings)
    runner: Any = load_base_model(config, fetch(config.source), CORES).runner
    span = Span(0, WINDOW, range(WINDOW // runner.spec.block_size))
    logits = [
        runner.execute_model(ModelInput(tokens, [span], list(range(WINDOW - 1)))).result()
        for tokens in windows
    ]
    rows = torch.cat([torch.from_numpy(each).log_softmax(dim=1) for each in logits])
    return rows, weight_nbytes(runner._decoder.modules)


def main(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a model with 16-bit weights")
    parser.add_argument("files", nargs="*", help="quantised versions of it, such as GGUF files")
    parser.add_argument("--windows", type=int, default=4, help=f"of {WINDOW} tokens each")
    arguments = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    pages = [tokenizer.encode(text[:4000])[:WINDOW] for text in topics.values()]
    windows = [page for page in pages if len(page) == WINDOW][: arguments.windows]
    targets, kept = torch.tensor([token for window in windows for token in window[1:]]), {}

    def measure(settings: Settings) -> tuple[torch.Tensor, str]:
        if (key := repr(settings)) not in kept:
            kept[key] = log_probabilities(settings, windows)
        rows, nbytes = kept[key]
        return rows, f"{nbytes / 1e6:.0f} MB, perplexity {math.exp(F.nll_loss(rows, targets)):.3f}"

    for title, settings, changes in comparisons(arguments.model, arguments.files):
        reference, figures = measure(settings)
        print(f"Against {title}: {figures}", flush=True)
        for change in changes:
            rows, figures = measure(settings | change)
            divergence = F.kl_div(rows, reference, reduction="batchmean", log_target=True)
            print(f"  {change}: {figures}, KL {divergence:.5f}", flush=True)
