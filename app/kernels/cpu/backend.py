"""The CPU backend, which packs the arguments of the Numba kernels and calls them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from app.kernels.cpu import elementwise, expert_files, kv_blocks, lora, recurrent, routing, weight_cache
from app.kernels.cpu.attention import LAST_KEY, POSITION, ROPE_ROW, paged_attention
from app.kernels.cpu.expert_cache import ExpertCache
from app.kernels.cpu.grouped import CpuGroupedWeight, Groups, ResidentGroups
from app.kernels.cpu.jit import LANES, Floats, Ints
from app.kernels.cpu.kv_blocks import Cache
from app.kernels.cpu.linear import CpuWeight, Part
from app.kernels.cpu.lora import CpuLoRA
from app.kernels.cpu.panels import Panels
from app.kernels.cpu.quantized.product import Program, QuantizedPanels, program_for
from app.kernels.cpu.thread_pool import ThreadPool
from app.kernels.cpu.tiles import HAS_INT16, LAYOUTS, PANEL, PanelLayout
from app.kernels.interface import (
    NO_OVERRIDES,
    SILU,
    Activation,
    AttentionSpec,
    LayerStack,
    LoRALayers,
    RoutingSpec,
    ScanSpec,
    Span,
    TokenOverrides,
    lora_segments,
    rounding_eps,
    steering_scales,
    window_spans,
)
from app.kernels.memory import keep_freed_memory
from app.quantization.formats import Matrix, QuantizedTensor, StoredMatrix, WeightFormat, fuse
from app.quantization.quantizers import INT12, round_to_nearest


@dataclass(frozen=True)
class CpuKVCache:
    """One layer's paged KV cache, with the other arguments of its attention kernel."""

    q_size: int
    is_windowed: bool
    tensors: list[torch.Tensor]  # keys and values
    arrays: tuple[
        Cache, Cache, int, Floats, Floats, Floats
    ]  # their bytes and layout, cos_sin, sinks, qk_norm
    settings: tuple[float, float, float, int]  # eps, scale, softcap, window


@dataclass(frozen=True)
class CpuMetadata:
    """The batch metadata of the CPU kernels."""

    token_info: Ints  # [num_tokens, 5]: see `attention.POSITION`
    block_tables: Ints  # of all sequences, concatenated
    segments: Ints  # [n, 3]: adapter, start row, end row
    lora_table: NDArray[Any]  # [adapters, num_linear_ids, MAX_FUSED_PARTS] of LORA_ENTRY
    windowed: "CpuMetadata | None"  # for sliding-window layers, if they have their own block tables
    recurrence: tuple[Ints, Ints] | None  # see `recurrent.build_metadata`
    steering: Floats | None  # see `steering_scales`

    @property
    def positions(self) -> Ints:
        return self.token_info[:, POSITION]


class CpuKernels:
    """The backend for CPUs. Activations are float32, and weights stay in the format that they come in.

    With `fast`, the base model's products are in integers wherever the CPU gains by that: activations are
    rounded, and float weights become `INT12`. With `expert_cache_bytes`, experts stay on disk, and so many
    bytes of them are kept in memory.
    """

    name = "numba"
    samples_on_device = False
    shares_kv = False  # its two products need keys and values in different layouts
    device = torch.device("cpu")
    activation_dtype = torch.float32
    block_size = PANEL

    def __init__(
        self,
        threads: int,
        fast: bool = False,
        kv_dtype: torch.dtype = torch.float32,
        expert_cache_bytes: int | None = None,
    ) -> None:
        keep_freed_memory()
        self.warnings: list[str] = []
        self.kv_dtype = kv_dtype
        self.eps = rounding_eps(kv_dtype, torch.int8 if fast else torch.float32)
        self._fast = fast
        self._rounds_floats = fast and HAS_INT16
        self._pool = ThreadPool(threads)
        self._pool_state = self._pool.state
        self._expert_cache = None if expert_cache_bytes is None else ExpertCache(expert_cache_bytes)
        self.streams_experts = self._expert_cache is not None

    def pack_vector(self, weight: torch.Tensor) -> Floats:
        return weight.to(torch.float32, copy=True).numpy()

    def pack_weight(self, weight: Matrix, bias: torch.Tensor | None = None, linear_id: int = 0) -> CpuWeight:
        return self._assemble([self._pack(weight)], bias, linear_id)

    def load_weight(
        self, matrices: Sequence[StoredMatrix], bias: torch.Tensor | None = None, linear_id: int = 0
    ) -> CpuWeight:
        pack, key = partial(self._pack_stored, matrices), self._cache_key(matrices)
        parts = weight_cache.load_or_pack(*key, pack, self._program) if key else pack()
        return self._assemble(parts, bias, linear_id)

    def _pack_stored(self, matrices: Sequence[StoredMatrix]) -> list[Part]:
        return [self._pack(each) for each in fuse([m.read() for m in matrices])]

    def _cache_key(self, matrices: Sequence[StoredMatrix]) -> tuple[str, list[object]] | None:
        """Return the model and the key under which some matrices are cached once packed, if they are."""
        keys = [matrix.cache_key for matrix in matrices if matrix.cache_key]
        return (keys[0][0], [keys, LANES, self._rounds_floats]) if keys else None

    def _pack(self, weight: Matrix) -> Part:
        if self._rounds_floats and isinstance(weight, torch.Tensor):
            weight = round_to_nearest(weight, INT12)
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

    def pack_grouped(self, weights: torch.Tensor, linear_id: int) -> CpuGroupedWeight:
        groups = ResidentGroups([[self._pack(weight)] for weight in weights])
        return CpuGroupedWeight(groups, np.empty((len(weights), 0), np.float32), linear_id)

    def load_experts(
        self, experts: Sequence[Sequence[StoredMatrix]], bias: torch.Tensor | None, linear_id: int
    ) -> CpuGroupedWeight:
        packers = [partial(self._pack_stored, matrices) for matrices in experts]
        groups: Groups
        if not (key := self._cache_key([matrix for matrices in experts for matrix in matrices])):
            groups = ResidentGroups([pack() for pack in packers])
        elif self._expert_cache:
            groups = self._expert_cache.add(expert_files.open_or_pack(*key, packers, self._program))
        else:
            groups = ResidentGroups(expert_files.map_or_pack(*key, packers, self._program))
        return CpuGroupedWeight(
            groups, self.pack_vector(torch.empty(len(experts), 0) if bias is None else bias), linear_id
        )

    def prefetch_experts(self, weight: CpuGroupedWeight, ids: Ints) -> None:
        weight.groups.prefetch(ids)

    def pack_lora(self, layers: LoRALayers, num_linear_ids: int) -> CpuLoRA:
        return CpuLoRA.pack(layers, num_linear_ids)

    def allocate_kv_cache(self, spec: AttentionSpec, num_blocks: int) -> CpuKVCache:
        dim, dtype = spec.head_dim, self.kv_dtype
        tensors = kv_blocks.allocate(num_blocks, spec.num_kv_heads, dim, dtype)
        keys, values = (tensor.flatten(2).view(torch.uint8).numpy() for tensor in tensors)
        qk_norm = self.pack_vector(torch.empty(0, dim) if spec.qk_norm is None else spec.qk_norm)
        cos_sin = torch.empty(0, 0, dtype=torch.float32) if spec.cos_sin is None else spec.cos_sin
        sinks = self.pack_vector(torch.empty(0) if spec.sinks is None else spec.sinks)
        softcap, window = float(spec.softcap or 0), spec.sliding_window or num_blocks * PANEL
        settings = spec.eps, float(spec.softmax_scale), softcap, window
        layout = LAYOUTS.index(PanelLayout(dtype, PANEL))
        arrays = keys, values, layout, cos_sin.numpy(), sinks, qk_norm
        return CpuKVCache(spec.q_size, bool(spec.sliding_window), tensors, arrays, settings)

    def kv_block_views(self, cache: CpuKVCache) -> list[torch.Tensor]:
        return cache.tensors

    def capture_graphs(
        self, layers: LayerStack, hidden_size: int, max_model_len: int, num_directions: int = 0
    ) -> LayerStack:
        return layers

    def build_metadata(self, spans: Sequence[Span]) -> CpuMetadata:
        token_info: list[tuple[int, ...]] = []
        block_tables: list[int] = []
        for span in spans:
            end, offset = span.start + span.length, span.rope_offset
            token_info += [
                (at, len(block_tables), end - at, at + offset, at) for at in range(span.start, end)
            ]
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
        windowed = self.build_metadata(own) if (own := window_spans(spans)) else None
        recurrence = recurrent.build_metadata(spans) if spans[0].state_slots else None
        tables = np.array(token_info), np.array(block_tables)
        return CpuMetadata(*tables, bounds, table, windowed, recurrence, steering_scales(spans))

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

    def concat(self, *parts: Floats) -> Floats:
        return np.concatenate([part.reshape(len(part), -1) for part in parts], axis=1)

    def rms_norm(self, x: Floats, weight: Floats, eps: float) -> Floats:
        out = np.empty_like(x)
        elementwise.rms_norm(self._pool_state, x, weight, eps, out)
        return out

    def linear(
        self, x: Floats, weight: CpuWeight, metadata: CpuMetadata, residual: Floats | None = None
    ) -> Floats:
        return weight.multiply(self._pool_state, x, residual, (metadata.segments, metadata.lora_table))

    def glu(self, gate_up: Floats, activation: Activation = SILU) -> Floats:
        out = np.empty((len(gate_up), gate_up.shape[1] // 2), np.float32)
        elementwise.glu(self._pool_state, gate_up, *activation, out)
        return out

    def steer(self, y: Floats, directions: Floats, metadata: CpuMetadata, project: bool) -> None:
        assert metadata.steering is not None
        if directions.shape != (metadata.steering.shape[1], y.shape[1]):  # the kernel checks no bounds
            raise ValueError(f"Directions of {directions.shape} do not fit this batch.")
        elementwise.steer(y, directions, metadata.steering, project)

    def select_experts(
        self, logits: Floats, spec: RoutingSpec, bias: Floats | None = None
    ) -> tuple[Ints, Floats]:
        return routing.select_experts(
            logits, np.zeros(logits.shape[1], np.float32) if bias is None else bias, *spec
        )

    def grouped_linear(self, x: Floats, weight: CpuGroupedWeight, ids: Ints, metadata: CpuMetadata) -> Floats:
        return weight.multiply(self._pool_state, x, ids, (metadata.segments, metadata.lora_table))

    def weighted_sum(self, y: Floats, weights: Floats, residual: Floats | None) -> Floats:
        out = np.zeros((len(weights), y.shape[1]), np.float32) if residual is None else residual
        routing.add_weighted(self._pool_state, y, weights, out)
        return out

    def causal_conv(
        self, x: Floats, weights: Floats, state: Floats, metadata: CpuMetadata, silu: bool
    ) -> Floats:
        assert metadata.recurrence
        return recurrent.causal_conv(self._pool_state, x, weights, state, *metadata.recurrence, silu)

    def recurrent_scan(
        self,
        qkv: Floats,
        gates: Floats,
        parameters: Floats,
        state: Floats,
        spec: ScanSpec,
        metadata: CpuMetadata,
    ) -> Floats:
        assert metadata.recurrence
        bounds, slots = metadata.recurrence
        return recurrent.scan(self._pool_state, qkv, gates, parameters, state, bounds, slots, *spec)

    def attention(
        self,
        qkv: Floats,
        cache: CpuKVCache,
        metadata: CpuMetadata,
        qk_norm: Floats | None = None,
        overrides: TokenOverrides = NO_OVERRIDES,
    ) -> Floats:
        arrays = cache.arrays if qk_norm is None else (*cache.arrays[:-1], qk_norm)
        out = np.empty((len(qkv), cache.q_size), np.float32)
        if cache.is_windowed:
            metadata = metadata.windowed or metadata
        token_info = metadata.token_info if overrides is NO_OVERRIDES else metadata.token_info.copy()
        if overrides.cos_sin is not None:
            arrays = (*arrays[:3], overrides.cos_sin.contiguous().numpy(), *arrays[4:])
            token_info[:, ROPE_ROW] = np.arange(len(qkv))
        if overrides.last_keys is not None:
            token_info[:, LAST_KEY] = overrides.last_keys.numpy()
        batch = token_info, metadata.block_tables
        paged_attention(self._pool_state, qkv, *arrays, *cache.settings, *batch, out)
        return out

    def to_numpy(self, x: Floats) -> Floats:
        return x

    def from_torch(self, x: torch.Tensor) -> Floats:
        return x.contiguous().numpy()

    def to_torch(self, x: Floats) -> torch.Tensor:
        return torch.from_numpy(x)

    def rest(self) -> None:
        self._pool.rest()

    def stats(self) -> dict[str, int]:
        return self._expert_cache.stats() if self._expert_cache else {}

    def close(self) -> None:
        if self._expert_cache:
            self._expert_cache.close()
