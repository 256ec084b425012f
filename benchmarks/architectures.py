"""Experiments on mixtures of experts, and on a native family against Llama."""

import os
import tempfile
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from app.kernels.cpu.expert_files import SUFFIX
from app.sources import cache_folder
from benchmarks.inputs import GRANITE, GRANITE_MOE, Words, random_expert_adapters
from benchmarks.servers import application, generator, roundhouse
from benchmarks.workloads import TOKENS_OUT, Figures, Generate
from tests.load import Body, Client, call
from tests.servers import replicas_among

EXPERTS_GB = 24 * 32 * 3 * 1024 * 512 * 8.5 / 8 / 2**30  # all of the Granite MoE's, in int8
QUESTIONS = [
    "Write a short story about a lighthouse keeper.",
    "Explain why the sky is blue.",
    "Write a Python function that merges two sorted lists.",
    "What should I pack for a week of hiking in the autumn?",
    "Describe how a bill becomes a law.",
    "Give me a recipe for a lentil soup.",
]


def _named(base: str) -> Callable[[int | None], Body]:
    return lambda adapter: {"model": base if adapter is None else f"lora{adapter}"}


async def expert_adapters(repeats: int) -> AsyncIterator[Figures]:
    """16 clients over 8 adapters on attention and experts, as a share of the base model's throughput"""
    words, model = (
        Words(GRANITE_MOE, 0),
        generator(GRANITE_MOE, random_expert_adapters(GRANITE_MOE, 8), quantization="int8"),
    )
    with roundhouse(application({"base": model})) as server:
        async with Client(server.url) as client:
            for _ in range(repeats):
                base, adapted = [
                    (await Generate(16, 16, count)(client, _named("base"), words))["tokens/s"]
                    for count in (0, 8)
                ]
                yield {"share": adapted / base, "adapters, tokens/s": adapted, "base, tokens/s": base}


async def granite_against_llama(repeats: int) -> AsyncIterator[Figures]:
    """granite-4.0-350m, as a share of the throughput of a random Llama of its shape"""
    words, granite = Words(GRANITE, 0), AutoConfig.from_pretrained(GRANITE)
    keys = (
        "vocab_size",
        "hidden_size",
        "num_hidden_layers",
        "num_attention_heads",
        "num_key_value_heads",
        "tie_word_embeddings",
    )
    llama = AutoConfig.for_model(
        "llama",
        intermediate_size=granite.shared_intermediate_size,
        **{key: getattr(granite, key) for key in keys},
    )
    with tempfile.TemporaryDirectory() as folder:
        AutoModelForCausalLM.from_config(llama, dtype=torch.bfloat16).save_pretrained(folder)
        AutoTokenizer.from_pretrained(GRANITE).save_pretrained(folder)
        with roundhouse(application({"granite": generator(GRANITE), "llama": generator(folder)})) as server:
            async with Client(server.url) as client:
                for _ in range(repeats):
                    figures = {}
                    for name, work in {"16 clients": Generate(16, 16), "1 client": Generate(1, 2)}.items():
                        ours, theirs = [
                            (await work(client, _named(model), words))["tokens/s"]
                            for model in ("granite", "llama")
                        ]
                        figures |= {f"{name}, share": ours / theirs, f"{name}, tokens/s": ours}
                    yield figures


def expert_cache(share: float) -> Callable[[int], AsyncIterator[Figures]]:
    """One client's speed with a share of the experts cached, and none in the page cache."""

    async def experiment(repeats: int) -> AsyncIterator[Figures]:
        model = generator(GRANITE_MOE, expert_cache_gb=share * EXPERTS_GB, quantization="int8")
        with roundhouse(application({"base": model})) as server, _without_page_cache():
            [replica] = replicas_among(server.processes, "base")
            root = server.url.removesuffix("/v1")

            def counters() -> list[float]:
                time.sleep(2)  # for the replica's next report
                engine = call("GET", f"{root}/status").json()["models"]["base"]["engine"]
                return [engine["expert_hits"], engine["expert_misses"], replica.io_counters().read_bytes]

            for repeat in range(repeats):
                messages = [{"role": "user", "content": QUESTIONS[repeat % len(QUESTIONS)]}]
                body = {"model": "base", "messages": messages, "temperature": 0, "max_tokens": TOKENS_OUT}
                before, began = counters(), time.perf_counter()
                call("POST", f"{root}/v1/chat/completions", json=body | {"ignore_eos": True})
                seconds = time.perf_counter() - began
                hits, misses, nbytes = (new - old for new, old in zip(counters(), before, strict=True))
                yield {
                    "tokens/s": TOKENS_OUT / seconds,
                    "hit rate": hits / (hits + misses),
                    "read from disk, GB/s": nbytes / seconds / 1e9,
                    "generator's memory, GB": replica.memory_full_info().pss / 1e9,
                }

    return experiment


@contextmanager
def _without_page_cache() -> Iterator[None]:
    """Keep dropping the packed experts from the page cache, as a machine that is short of memory would."""
    done, files = (
        threading.Event(),
        [path.open("rb") for path in cache_folder("weights").glob(f"*/*{SUFFIX}")],
    )

    def drop() -> None:
        while not done.wait(0.02):
            for file in files:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    os.sync()  # pages that are yet to be written cannot be dropped
    (thread := threading.Thread(target=drop)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        for file in files:
            file.close()
