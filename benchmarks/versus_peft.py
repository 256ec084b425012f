"""16 requests over 8 adapters: Roundhouse over HTTP against PEFT's own mixed-adapter `generate`."""

import argparse
import asyncio
import statistics
import time
from collections.abc import Iterator
from pathlib import Path

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from benchmarks.inputs import SMALL, Words, random_adapters
from benchmarks.servers import application, generator, parse_with_settings, roundhouse
from tests.load import Client, closed_loop, completion

CLIENTS, TOKENS_IN, TOKENS_OUT, ROUNDS = 16, 128, 64, 3

Round = list[tuple[str, list[int]]]  # adapter and prompt


async def ours(adapters: dict[str, Path], rounds: list[Round]) -> list[float]:
    with roundhouse(application({"base": generator(SMALL, adapters)})) as server:
        async with Client(server.url) as client:
            batches = [[completion(prompt, TOKENS_OUT, model=name) for name, prompt in one] for one in rounds]
            return [(await closed_loop(client.stream, bodies, CLIENTS))[1] for bodies in batches]


def peft(adapters: dict[str, Path], rounds: list[Round]) -> Iterator[float]:
    (first, folder), *others = adapters.items()
    base = AutoModelForCausalLM.from_pretrained(SMALL, dtype=torch.float32)  # its faster type on these CPUs
    model = PeftModel.from_pretrained(base, folder, adapter_name=first)
    for name, folder in others:
        model.load_adapter(folder, adapter_name=name)
    for requests in rounds:
        names, prompts = zip(*requests, strict=True)
        began = time.perf_counter()
        model.eval().generate(
            input_ids=torch.tensor(prompts),
            attention_mask=torch.ones(CLIENTS, TOKENS_IN),
            adapter_names=list(names),
            do_sample=False,
            min_new_tokens=TOKENS_OUT,
            max_new_tokens=TOKENS_OUT,
        )
        yield time.perf_counter() - began


def main(parser: argparse.ArgumentParser) -> None:
    parse_with_settings(parser)
    adapters, words = random_adapters(SMALL, 8), Words(SMALL, seed=0)
    names = list(adapters) * (CLIENTS // len(adapters))
    rounds = [[(name, words.tokens(TOKENS_IN)) for name in names] for _ in range(ROUNDS)]
    timings = {"Roundhouse": asyncio.run(ours(adapters, rounds)), "PEFT": list(peft(adapters, rounds))}
    medians = {}
    for name, seconds in timings.items():
        rates = [CLIENTS * TOKENS_OUT / one for one in seconds]
        medians[name] = statistics.median(rates)
        print(f"{name}: {medians[name]:.1f} output tokens/s ({min(rates):.1f} to {max(rates):.1f})")
    print(f"Ratio: {medians['Roundhouse'] / medians['PEFT']:.2f}")
