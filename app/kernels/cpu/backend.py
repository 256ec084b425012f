"""The CPU backend, which packs the arguments of the Numba kernels and calls them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from app.kernels.cpu import elementwise, lora, weight_cache
from app.kernels.cpu.attention import Cache, paged_attention
from app.kernels.cpu.jit import LANES, Floats, Ints
from app.kernels.cpu.linear import CpuWeight, Part
from app.kernels.cpu.panels import Panels
from app.kernels.cpu.quantized.product import Program, QuantizedPanels, program_for
from app.kernels.cpu.quantized.simd import HOST
from app.kernels.cpu.thread_pool import ThreadPool
from app.kernels.cpu.tiles import LAYOUTS, PANEL, PanelLayout
from app.kernels.interface import AttentionSpec, LayerStack, LoRALayers, Span, lora_segments, rounding_eps
from app.quantization.formats import Matrix, QuantizedTensor, StoredMatrix, WeightFormat, fuse
from app.quantization.quantizers import round_to_bfloat16


@dataclass(frozen=True)
class CpuLoRA:
    """An adapter's LoRA matrices, packed into panels, with a table of their addresses."""

    table: NDArray[Any]  # [num_linear_ids, MAX_FUSED_PARTS] of LORA_ENTRY
    tensors: list[torch.Tensor]  # that the table's addresses point into


@dataclass(frozen=True)
class CpuKVCache:
    """One layer's paged KV cache, with the other arguments of its attention kernel."""

    q_size: int
    tensors: list[torch.Tensor]  # keys and values
    arrays: tuple[Cache, Cache, int, Floats, Floats]  # their bytes and layout, cos_sin, qk_norm
    settings: tuple[float, float, float, int]  # eps, scale, softcap, window


@dataclass(frozen=True)
class CpuMetadata:
    """The batch metadata of the CPU kernels."""

    token_info: Ints  # [num_tokens, 3]: see `attention.POSITION`
    block_tables: Ints  # of all sequences, concatenated
    segments: Ints  # [n, 3]: adapter, start row, end row
    lora_table: NDArray[Any]  # [adapters, num_linear_ids, MAX_FUSED_PARTS] of LORA_ENTRY


class CpuKernels:
    """The backend for CPUs. Activations are float32, and weights stay in the format that they come in.

    With `fast`, the base model's products round their activations wherever the CPU gains by that.
    """

    name = "numba"
    samples_on_device = False
    device = torch.device("cpu")
    activation_dtype = torch.float32
    block_size = PANEL

    def __init__(self, threads: int, fast: bool = False, kv_dtype: torch.dtype = torch.float32) -> None:
        self.warnings: list[str] = []
        self.kv_dtype = kv_dtype
        self.eps = rounding_eps(kv_dtype, torch.int8 if fast else torch.float32)
        self._fast = fast
        self.uses_bfloat16 = fast and bool(HOST.instruction("dot_bfloat16"))
        self._pool = ThreadPool(threads)
        self._pool_state = self._pool.state

    def pack_vector(self, weight: torch.Tensor) -> Floats:
        return weight.to(torch.float32, copy=True).numpy()

    def pack_weight(self, weight: Matrix, bias: torch.Tensor | None = None, linear_id: int = 0) -> CpuWeight:
        return self._assemble([self._pack(weight)], bias, linear_id)

    def load_weight(
        self, matrices: Sequence[StoredMatrix], bias: torch.Tensor | None = None, linear_id: int = 0
    ) -> CpuWeight:
        def pack() -> list[Part]:
            return [self._pack(self._for_dot_products(each)) for each in fuse([m.read() for m in matrices])]

        if not (keys := [matrix.cache_key for matrix in matrices if matrix.cache_key]):
            return self._assemble(pack(), bias, linear_id)
        parts = weight_cache.load_or_pack(keys[0][0], [keys, LANES, self.uses_bfloat16], pack, self._program)
        return self._assemble(parts, bias, linear_id)

    def _for_dot_products(self, weight: Matrix) -> Matrix:
        if self.uses_bfloat16 and isinstance(weight, torch.Tensor) and weight.itemsize == 2:
            return round_to_bfloat16(weight)
        return weight

    def _pack(self, weight: Matrix) -> Part:
        if isinstance(weight, QuantizedTensor):
            return QuantizedPanels.pack(weight, self._program(weight.format))
        return Panels.pack(weight)

    def _program(self, form: WeightFormat) -> Program:
        program = program_for(form, self._fast)
        if program.warning and program.warning not in self.warnings:
            self.warnings.append(program.warning)
        return program

    def _assemble(self, parts: list[Part], bias: torch.Tensor | None, linear_id: int) -> CpuWeight:
        return CpuWeight.from_parts(
            parts, self.pack_vector(torch.empty(0) if bias is None else bias), linear_id
        )

    def pack_lora(self, layers: LoRALayers, num_linear_ids: int) -> CpuLoRA:
        packed = CpuLoRA(np.zeros((num_linear_ids, lora.MAX_FUSED_PARTS), lora.LORA_ENTRY), [])
        for linear_id, group in layers.items():
            for part, pair in enumerate(group):
                a = Panels.pack(pair.lora_a, LANES)
                steps = [Panels.pack(step) for step in pair.lora_b.split(lora.RANK_STEP, dim=1)]
                b = torch.cat([step.data.flatten() for step in steps])
                packed.tensors.extend([a.data, b])
                weights = a.data.data_ptr(), a.layout, b.data_ptr(), steps[0].layout
                rank, columns = len(pair.lora_a), len(pair.lora_b)
                packed.table[linear_id, part] = *weights, rank, pair.output_offset, columns, pair.scaling
        return packed

    def allocate_kv_cache(self, spec: AttentionSpec, num_blocks: int) -> CpuKVCache:
        heads, dim, dtype = spec.num_kv_heads, spec.head_dim, self.kv_dtype
        shapes: list[tuple[int, ...]] = [(dim, PANEL), (-(-dim // PANEL), PANEL, PANEL)]
        if dtype == torch.int8:  # with room for the scales
            shapes = [(math.prod(shape) + 4 * PANEL,) for shape in shapes]
        # The system backs these with memory only as blocks are first written.
        tensors = [torch.empty(num_blocks, heads, *shape, dtype=dtype) for shape in shapes]
        keys, values = (tensor.flatten(2).view(torch.uint8).numpy() for tensor in tensors)
        qk_norm = self.pack_vector(torch.empty(0, dim) if spec.qk_norm is None else spec.qk_norm)
        cos_sin = torch.empty(0, dim, dtype=torch.float32) if spec.cos_sin is None else spec.cos_sin
        softcap, window = float(spec.softcap or 0), spec.sliding_window or num_blocks * PANEL
        settings = spec.eps, float(spec.softmax_scale), softcap, window
        layout = LAYOUTS.index(PanelLayout(dtype, PANEL))
        return CpuKVCache(spec.q_size, tensors, (keys, values, layout, cos_sin.numpy(), qk_norm), settings)

    def kv_block_views(self, cache: CpuKVCache) -> list[torch.Tensor]:
        return cache.tensors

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
            (index, row, min(end, row + lora.SEGMENT_ROWS))
            for index, (_, start, end) in enumerate(adapters)
            for row in range(start, end, lora.SEGMENT_ROWS)
        ]
        entries = b"".join(adapter.table.tobytes() for adapter, _, _ in adapters)
        num_linear_ids = len(adapters[0][0].table) if adapters else 1
        table = np.frombuffer(entries, lora.LORA_ENTRY).reshape(-1, num_linear_ids, lora.MAX_FUSED_PARTS)
        bounds = np.array(segments, np.int64).reshape(-1, 3)
        return CpuMetadata(np.array(token_info), np.array(block_tables), bounds, table)

    def embed(self, weight: CpuWeight, token_ids: Sequence[int]) -> Floats:
        outputs = np.array(token_ids, np.int64)
        if len(outputs) and not 0 <= outputs.min() <= outputs.max() < weight.out_features:
            raise IndexError(f"A token id is outside the {weight.out_features} rows of the embedding.")
        if len(weight.parts) == 1:
            return weight.parts[0].rows(outputs)
        ends = np.cumsum([part.out_features for part in weight.parts])
        owners = ends.searchsorted(outputs, side="right")
        starts = ends - [part.out_features for part in weight.parts]
        rows = [part.rows(outputs[owners == i] - starts[i]) for i, part in enumerate(weight.parts)]
        return np.concatenate(rows)[owners.argsort(kind="stable").argsort()]

    def gather_rows(self, x: Floats, indices: Sequence[int]) -> Floats:
        return x[list(indices)]

    def rms_norm(self, x: Floats, weight: Floats, eps: float) -> Floats:
        out = np.empty_like(x)
        elementwise.rms_norm(self._pool_state, x, weight, eps, out)
        return out

    def linear(
        self, x: Floats, weight: CpuWeight, metadata: CpuMetadata, residual: Floats | None = None
    ) -> Floats:
        return weight.multiply(self._pool_state, x, residual, (metadata.segments, metadata.lora_table))

    def swiglu(self, gate_up: Floats) -> Floats:
        out = np.empty((len(gate_up), gate_up.shape[1] // 2), np.float32)
        elementwise.swiglu(self._pool_state, gate_up, out)
        return out

    def attention(
        self, qkv: Floats, cache: CpuKVCache, metadata: CpuMetadata, qk_norm: Floats | None = None
    ) -> Floats:
        arrays = cache.arrays if qk_norm is None else (*cache.arrays[:4], qk_norm)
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
