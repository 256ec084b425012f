"""Prefill and decode on the bare CPU kernels, each as a share of what the machine can do.

The arithmetic limit is a loop of nothing but the multiply-adds that the model's main format uses. The
bandwidth limit is the faster of two plain reads of memory. Both are measured between the steps.
"""

import argparse
import ctypes
import statistics
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import psutil
from llvmlite import binding, ir
from numba.core import cgutils

from app.config import GeneratorConfig
from app.engine.model_runner import DecoderSpec
from app.kernels.cpu.jit import I64
from app.kernels.cpu.quantized import emitter
from app.kernels.cpu.quantized.dots import Dot
from app.kernels.cpu.quantized.product import program_for
from app.kernels.cpu.simd import HOST, VectorBuilder
from app.kernels.interface import Span
from app.kernels.memory import weight_nbytes
from app.kernels.selection import kernels_for
from app.models.interface import LoadOptions, ModelInput
from app.models.registry import load_decoder
from app.quantization.quantizers import INT8
from app.sources import fetch

PROMPT, CONTEXT, STREAMS = 128, 160, 16
_SUMS, _ROUNDS = 8, 20_000_000


def seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def on_threads(threads: int, work: Callable[[int], object]) -> float:
    with ThreadPoolExecutor(threads) as pool:
        return seconds(lambda: list(pool.map(work, range(threads))))


def arithmetic_limit(dot: Dot, threads: int) -> float:
    """Return the multiply-adds in a second."""
    module = ir.Module(context=ir.Context())
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [I64]), "spin")
    b, [memory] = VectorBuilder(function.append_basic_block(), HOST), function.args
    weights = [next(dot.operands(b, b.read(memory, 64 * half, b.bytes))) for half in range(2)]
    sums = [cgutils.alloca_once_value(b, dot.start(b, memory)) for _ in range(_SUMS)]
    with cgutils.for_range(b, I64(_ROUNDS)) as loop:
        address = b.add(memory, b.and_(loop.index, I64(256)))  # it varies, so that no product can be hoisted
        for index, cell in enumerate(sums):
            x = b.read_broadcast(address, index // 2 * 4, b.ints)
            b.store(dot.accumulate(b, b.load(cell), weights[index % 2], x), cell)
    for index, cell in enumerate(sums):
        b.write(b.load(cell), memory, 1024 + 64 * index)
    b.ret_void()
    engine = binding.create_mcjit_compiler(*emitter.optimize(module, HOST))
    spin = ctypes.CFUNCTYPE(None, ctypes.c_int64)(engine.get_function_address("spin"))
    buffer = np.zeros(2048, np.uint8)
    count = threads * _ROUNDS * _SUMS * HOST.lanes * 4 // dot.value_bytes
    return count / min(on_threads(threads, lambda _: spin(buffer.ctypes.data)) for _ in range(3))


def bandwidth_limit(memory: np.ndarray) -> float:
    """Return the bytes read in a second."""
    reads = (lambda core: memory[core].max(), lambda core: np.bitwise_or.reduce(memory[core]))
    return memory.nbytes / min(on_threads(len(memory), read) for read in reads for _ in range(2))


def main(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", help="a model")
    parser.add_argument("--arithmetic", default="fast")
    parser.add_argument("--quantization")
    parser.add_argument("--threads", type=int, nargs="+", default=[psutil.cpu_count(logical=False)])
    settings = vars(parser.parse_args())
    for threads in settings.pop("threads"):
        print(f"{threads} threads")
        measure(GeneratorConfig(device="cpu", **settings), threads)


def measure(config: GeneratorConfig, threads: int) -> None:
    decoder = load_decoder(
        fetch(config.source), kernels_for(config, threads), LoadOptions.from_config(config)
    )
    blocks = CONTEXT // decoder.kernels.block_size + 1
    decoder.allocate_kv_cache(2 * CONTEXT, STREAMS * blocks)
    tables = [range(stream * blocks, (stream + 1) * blocks) for stream in range(STREAMS)]
    for cache in decoder.kv_caches:
        for view in decoder.kernels.kv_block_views(cache):
            view.zero_()

    projections = decoder.modules.projections
    [(form, _)] = Counter(getattr(each.weight.parts[0], "format", None) for each in projections).most_common(
        1
    )
    dot = program_for(form or INT8, bool(form) and config.arithmetic == "fast").dot  # or else float32's
    memory = np.ones((threads, 2**27 // threads), np.int64)
    in_layers, kv_bytes = (
        sum(each.num_parameters for each in projections),
        DecoderSpec.from_decoder(decoder).kv_bytes_per_token,
    )
    weight_bytes = weight_nbytes([decoder.modules.lm_head, projections])
    steps = {f"prefill of {PROMPT} tokens": ([Span(0, PROMPT, tables[0])], [PROMPT - 1])}
    for count in (STREAMS, 1):
        steps[f"decode of {count}"] = (
            [Span(CONTEXT, 1, table) for table in tables[:count]],
            list(range(count)),
        )

    for name, (spans, logits) in steps.items():
        tokens = list(range(100, 100 + sum(span.length for span in spans)))
        products = len(tokens) * in_layers + len(logits) * decoder.modules.lm_head.num_parameters
        nbytes = weight_bytes + kv_bytes * sum(span.start for span in spans)
        step = partial(decoder.forward, ModelInput(tokens, spans, logits))
        time_s = statistics.median(seconds(step) for _ in range(7))
        peak, bandwidth = arithmetic_limit(dot, threads), bandwidth_limit(memory)
        print(
            f"{name}: {1000 * time_s:.0f} ms, {len(tokens) / time_s:.1f} tokens/s, "
            f"{products / time_s / peak:.0%} of {peak / 1e9:.0f} G multiply-adds/s, "
            f"{nbytes / time_s / bandwidth:.0%} of {bandwidth / 1e9:.1f} GB/s"
        )
