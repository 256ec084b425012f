"""The CPU backend, which packs the arguments of the Numba kernels and calls them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from app.kernels.cpu import elementwise, linear
from app.kernels.cpu.attention import paged_attention
from app.kernels.cpu.jit import LANES, Floats, Ints
from app.kernels.cpu.panels import Int8Panels, Panels
from app.kernels.cpu.thread_pool import ThreadPool
from app.kernels.cpu.tiles import PANEL
from app.kernels.interface import AttentionSpec, LayerStack, LoRALayers, Span, lora_segments
from app.quantization.formats import INT8, WeightFormat


@dataclass(frozen=True)
class CpuWeight:
    """A linear layer's weight, packed into panels, and its bias."""

    panels: Panels
    address: int
    out_features: int
    bias: Floats  # empty if there is none
    linear_id: int


@dataclass(frozen=True)
class CpuLoRA:
    """An adapter's LoRA matrices, packed into panels, with a table of their addresses."""

    table: NDArray[Any]  # [num_linear_ids, MAX_FUSED_PARTS] of LORA_ENTRY
    tensors: list[torch.Tensor]  # that the table's addresses point into


@dataclass(frozen=True)
class CpuKVCache:
    """One layer's paged KV cache, with the other arguments of its attention kernel."""

    q_size: int
    arrays: tuple[Floats, Floats, Floats, Floats]  # keys, values, cos_sin, qk_norm
    settings: tuple[float, float, float, int]  # eps, scale, softcap, window


@dataclass(frozen=True)
class CpuMetadata:
    """The batch metadata of the CPU kernels."""

    token_info: Ints  # [num_tokens, 3]: see `attention.POSITION`
    block_tables: Ints  # of all sequences, concatenated
    segments: Ints  # [n, 3]: adapter, start row, end row
    lora_table: NDArray[Any]  # [adapters, num_linear_ids, MAX_FUSED_PARTS] of LORA_ENTRY


class CpuKernels:
    """The backend for CPUs: float32 arithmetic on weights that are in their saved dtype or in int8."""

    name = "numba"
    samples_on_device = False
    device = torch.device("cpu")
    activation_dtype = kv_dtype = torch.float32
    block_size = PANEL

    def __init__(self, threads: int, weight_format: WeightFormat | None = None) -> None:
        self.warnings: list[str] = []
        self.weight_format = weight_format
        self._pool = ThreadPool(threads)
        self._pool_state = self._pool.state

    def pack_vector(self, weight: torch.Tensor) -> Floats:
        return weight.to(torch.float32, copy=True).numpy()

    def pack_weight(
        self,
        weight: torch.Tensor,
        bias: torch.Tensor | None = None,
        linear_id: int = 0,
        quantize: bool = True,
    ) -> CpuWeight:
        panels = (
            Int8Panels.quantize(weight) if quantize and self.weight_format == INT8 else Panels.pack(weight)
        )
        biases = self.pack_vector(torch.empty(0) if bias is None else bias)
        return CpuWeight(panels, panels.data.data_ptr(), len(weight), biases, linear_id)

    def pack_lora(self, layers: LoRALayers, num_linear_ids: int) -> CpuLoRA:
        lora = CpuLoRA(np.zeros((num_linear_ids, linear.MAX_FUSED_PARTS), linear.LORA_ENTRY), [])
        for linear_id, group in layers.items():
            for part, pair in enumerate(group):
                a = Panels.pack(pair.lora_a, LANES)
                steps = [Panels.pack(step) for step in pair.lora_b.split(linear.RANK_STEP, dim=1)]
                b = torch.cat([step.data.flatten() for step in steps])
                lora.tensors.extend([a.data, b])
                weights = a.data.data_ptr(), a.layout, b.data_ptr(), steps[0].layout
                rank, columns = len(pair.lora_a), len(pair.lora_b)
                lora.table[linear_id, part] = *weights, rank, pair.output_offset, columns, pair.scaling
        return lora

    def allocate_kv_cache(self, spec: AttentionSpec, num_blocks: int) -> CpuKVCache:
        heads, dim, dtype = spec.num_kv_heads, spec.head_dim, self.kv_dtype
        # The system backs these with memory only as blocks are first written.
        keys = torch.empty(num_blocks, heads, dim, PANEL, dtype=dtype).numpy()
        values = torch.empty(num_blocks, heads, -(-dim // PANEL), PANEL, PANEL, dtype=dtype).numpy()
        qk_norm = self.pack_vector(torch.empty(0, dim) if spec.qk_norm is None else spec.qk_norm)
        cos_sin = torch.empty(0, dim, dtype=torch.float32) if spec.cos_sin is None else spec.cos_sin
        softcap, window = float(spec.softcap or 0), spec.sliding_window or num_blocks * PANEL
        settings = spec.eps, float(spec.softmax_scale), softcap, window
        return CpuKVCache(spec.q_size, (keys, values, cos_sin.numpy(), qk_norm), settings)

    def kv_block_views(self, cache: CpuKVCache) -> list[torch.Tensor]:
        return [torch.from_numpy(panels) for panels in cache.arrays[:2]]

    def capture_graphs(self, layers: LayerStack, hidden_size: int, max_model_len: int) -> LayerStack:
        return layers

    def build_metadata(self, spans: Sequence[Span]) -> CpuMetadata:
        token_info: list[tuple[int, int, int]] = []
        block_tables: list[int] = []
        for span in spans:
            token_info += [(span.start + i, len(block_tables), span.length - i) for i in range(span.length)]
            block_tables += span.block_table
        adapters = list(lora_segments(spans))
        segments = [
            (index, row, min(end, row + linear.SEGMENT_ROWS))
            for index, (_, start, end) in enumerate(adapters)
            for row in range(start, end, linear.SEGMENT_ROWS)
        ]
        entries = b"".join(lora.table.tobytes() for lora, _, _ in adapters)
        num_linear_ids = len(adapters[0][0].table) if adapters else 1
        table = np.frombuffer(entries, linear.LORA_ENTRY).reshape(-1, num_linear_ids, linear.MAX_FUSED_PARTS)
        bounds = np.array(segments, np.int64).reshape(-1, 3)
        return CpuMetadata(np.array(token_info), np.array(block_tables), bounds, table)

    def embed(self, weight: CpuWeight, token_ids: Sequence[int]) -> Floats:
        return weight.panels.rows(torch.tensor(token_ids)).contiguous().numpy()

    def gather_rows(self, x: Floats, indices: Sequence[int]) -> Floats:
        return x[list(indices)]

    def rms_norm(self, x: Floats, weight: Floats, eps: float) -> Floats:
        out = np.empty_like(x)
        elementwise.rms_norm(self._pool_state, x, weight, eps, out)
        return out

    def linear(
        self, x: Floats, weight: CpuWeight, metadata: CpuMetadata, residual: Floats | None = None
    ) -> Floats:
        y = np.empty((len(x), weight.out_features), np.float32) if residual is None else residual
        weights = weight.address, weight.panels.layout, weight.bias
        lora = metadata.segments, metadata.lora_table, weight.linear_id
        linear.linear(self._pool_state, x, *weights, y, y is residual, *lora)
        return y

    def swiglu(self, gate_up: Floats) -> Floats:
        out = np.empty((len(gate_up), gate_up.shape[1] // 2), np.float32)
        elementwise.swiglu(self._pool_state, gate_up, out)
        return out

    def attention(
        self, qkv: Floats, cache: CpuKVCache, metadata: CpuMetadata, qk_norm: Floats | None = None
    ) -> Floats:
        arrays = cache.arrays if qk_norm is None else (*cache.arrays[:3], qk_norm)
        out = np.empty((len(qkv), cache.q_size), np.float32)
        batch = metadata.token_info, metadata.block_tables
        paged_attention(self._pool_state, qkv, *arrays, *cache.settings, *batch, out)
        return out

    def to_numpy(self, x: Floats) -> Floats:
        return x

    def from_torch(self, x: torch.Tensor) -> Floats:
        return x.contiguous().numpy()

    def to_torch(self, x: Floats) -> torch.Tensor:
        return torch.from_numpy(x)
