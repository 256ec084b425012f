"""The kernels compiled for this CPU by Numba: float32 arithmetic on weights kept as they were saved."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from app.kernels.cpu import attention, elementwise, linear
from app.kernels.cpu.jit import LANES, Floats, Ints
from app.kernels.cpu.panels import Int8Panels, Panels
from app.kernels.cpu.thread_pool import Team
from app.kernels.cpu.tiles import PANEL
from app.kernels.interface import Attention, Layers, LowRank, Span, lora_runs


@dataclass(frozen=True)
class Matrix:
    panels: Panels
    address: int
    outputs: int
    bias: Floats  # empty if there is none
    site: int


@dataclass(frozen=True)
class Lora:
    pairs: NDArray[Any]  # [sites, 3] of linear.PAIR
    memory: list[torch.Tensor]  # what the pairs' addresses point into


@dataclass(frozen=True)
class KvCache:
    width: int
    tables: tuple[Floats, Floats, Floats, Floats]  # keys, values, rotary, qk_norm
    settings: tuple[float, float, float, int]  # eps, scale, softcap, window


@dataclass(frozen=True)
class Plan:
    tokens: Ints
    blocks: Ints
    runs: Ints
    pairs: NDArray[Any]


class CpuKernels:
    name = "numba"
    keeps_logits = False
    device = torch.device("cpu")
    dtype = torch.float32
    block_size = PANEL

    def __init__(self, threads: int, int8: bool = False) -> None:
        self.warnings: list[str] = []
        self._pack = Int8Panels.quantise if int8 else Panels.pack
        self._team = Team(threads)
        self._board = self._team.board

    def vector(self, weight: torch.Tensor) -> Floats:
        return weight.to(torch.float32, copy=True).numpy()

    def matrix(
        self, weight: torch.Tensor, bias: torch.Tensor | None = None, site: int = 0, exact: bool = False
    ) -> Matrix:
        panels = Panels.pack(weight) if exact else self._pack(weight)
        offsets = self.vector(torch.empty(0) if bias is None else bias)
        return Matrix(panels, panels.data.data_ptr(), len(weight), offsets, site)

    def lora(self, pairs: Mapping[int, Sequence[LowRank]], sites: int) -> Lora:
        lora = Lora(np.zeros((sites, 3), linear.PAIR), [])
        for site, group in pairs.items():
            for part, pair in enumerate(group):
                a = Panels.pack(pair.a, LANES)
                steps = [Panels.pack(step) for step in pair.b.split(linear.RANK_STEP, dim=1)]
                b = torch.cat([step.data.flatten() for step in steps])
                lora.memory.extend([a.data, b])
                weights = a.data.data_ptr(), a.format, b.data_ptr(), steps[0].format
                lora.pairs[site, part] = *weights, len(pair.a), pair.column, len(pair.b), pair.scale
        return lora

    def kv_cache(self, attention: Attention, blocks: int) -> KvCache:
        heads, dim = attention.kv_heads, attention.head_dim
        # The system backs these with memory only as blocks are first written.
        keys = torch.empty(blocks, heads, dim, PANEL, dtype=self.dtype).numpy()
        values = torch.empty(blocks, heads, -(-dim // PANEL), PANEL, PANEL, dtype=self.dtype).numpy()
        qk_norm = self.vector(torch.empty(0, dim) if attention.qk_norm is None else attention.qk_norm)
        rotary = torch.empty(0, dim, dtype=self.dtype) if attention.rotary is None else attention.rotary
        softcap, window = float(attention.softcap or 0), attention.window or blocks * PANEL
        return KvCache(
            attention.heads * dim,
            (keys, values, rotary.numpy(), qk_norm),
            (attention.eps, float(attention.score_scale), softcap, window),
        )

    def by_block(self, cache: KvCache) -> list[torch.Tensor]:
        return [torch.from_numpy(panels) for panels in cache.tables[:2]]

    def record(self, layers: Layers, width: int, positions: int) -> Layers:
        return layers

    def plan(self, spans: Sequence[Span]) -> Plan:
        tokens: list[tuple[int, int, int]] = []
        blocks: list[int] = []
        for span in spans:
            tokens += [(span.start + row, len(blocks), span.length - row) for row in range(span.length)]
            blocks += span.blocks
        adapters = list(lora_runs(spans))
        runs = [
            (index, row, min(end, row + linear.RUN_ROWS))
            for index, (_, first, end) in enumerate(adapters)
            for row in range(first, end, linear.RUN_ROWS)
        ]
        tables = b"".join(lora.pairs.tobytes() for lora, _, _ in adapters)
        sites = len(adapters[0][0].pairs) if adapters else 1
        pairs = np.frombuffer(tables, linear.PAIR).reshape(-1, sites, 3)
        return Plan(np.array(tokens), np.array(blocks), np.array(runs, np.int64).reshape(-1, 3), pairs)

    def embed(self, table: Matrix, tokens: Sequence[int]) -> Floats:
        return table.panels.rows(torch.tensor(tokens)).contiguous().numpy()

    def take(self, x: Floats, rows: Sequence[int]) -> Floats:
        return x[list(rows)]

    def rms_norm(self, x: Floats, weight: Floats, eps: float) -> Floats:
        out = np.empty_like(x)
        elementwise.rms_norm(self._board, x, weight, eps, out)
        return out

    def linear(self, x: Floats, matrix: Matrix, plan: Plan, add_to: Floats | None = None) -> Floats:
        y = np.empty((len(x), matrix.outputs), np.float32) if add_to is None else add_to
        weights = matrix.address, matrix.panels.format, matrix.bias
        linear.linear(self._board, x, *weights, y, y is add_to, plan.runs, plan.pairs, matrix.site)
        return y

    def swiglu(self, gate_up: Floats) -> Floats:
        out = np.empty((len(gate_up), gate_up.shape[1] // 2), np.float32)
        elementwise.swiglu(self._board, gate_up, out)
        return out

    def attend(self, qkv: Floats, cache: KvCache, plan: Plan, qk_norm: Floats | None = None) -> Floats:
        tables = cache.tables if qk_norm is None else (*cache.tables[:3], qk_norm)
        out = np.empty((len(qkv), cache.width), np.float32)
        attention.attend(self._board, qkv, *tables, *cache.settings, plan.tokens, plan.blocks, out)
        return out

    def to_numpy(self, x: Floats) -> Floats:
        return x

    def from_torch(self, x: torch.Tensor) -> Floats:
        return x.contiguous().numpy()

    def to_torch(self, x: Floats) -> torch.Tensor:
        return torch.from_numpy(x)
