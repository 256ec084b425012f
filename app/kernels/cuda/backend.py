"""The CUDA backend, which calls cuBLAS and the Triton kernels."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from app.kernels.cuda import elementwise, experts, lora, recurrent, selfcheck
from app.kernels.cuda.attention import paged_attention, rotate_and_store
from app.kernels.cuda.experts import GroupTiles
from app.kernels.cuda.graphs import CudaGraphRunner
from app.kernels.cuda.lora import CudaLoRA
from app.kernels.cuda.metadata import CudaMetadata
from app.kernels.cuda.quantized import CudaMatrix
from app.kernels.devices import upload
from app.kernels.interface import (
    NO_OVERRIDES,
    SILU,
    Activation,
    LayerStack,
    LoRALayers,
    PackedWeight,
    RoutingSpec,
    ScanSpec,
    Span,
    TokenOverrides,
)
from app.kernels.torch_storage import TorchGroupedWeight, TorchKVCache, TorchStorage, TorchWeight
from app.quantization.formats import Matrix, QuantizedTensor, WeightFormat, fuse


class QuantizedWeight(NamedTuple):
    """A linear layer whose weight has quantised parts, and its bias."""

    parts: list[CudaMatrix | Tensor]
    bias: Tensor | None
    linear_id: int

    def multiply(self, x: Tensor, residual: Tensor | None) -> Tensor:
        sizes = list(map(len, self.parts))
        y = x.new_empty(len(x), sum(sizes)) if residual is None else residual
        for part, columns in zip(self.parts, y.split(sizes, dim=1), strict=True):
            if isinstance(part, Tensor):
                columns.addmm_(x, part.T, beta=int(y is residual))
            else:
                part.multiply(x, columns, y is residual)
        return y if self.bias is None else y.add_(self.bias)


def _base_product(x: Tensor, weight: TorchWeight | QuantizedWeight, residual: Tensor | None) -> Tensor:
    if isinstance(weight, QuantizedWeight):
        return weight.multiply(x, residual)
    if residual is None:
        return F.linear(x, weight.data, weight.bias)
    residual.addmm_(x, weight.data.T)
    return residual if weight.bias is None else residual.add_(weight.bias)


class CudaKernels(TorchStorage):
    """The backend for NVIDIA GPUs: cuBLAS for matmuls with float weights, and Triton for the rest.

    No kernel's grid or arguments depend on which sequences or adapters are in a step. Kernels read those from
    the batch metadata, so one CUDA graph can be replayed for any of them.
    """

    name = "triton"
    samples_on_device = True
    _sorted: tuple[Tensor, GroupTiles] | None = None  # the latest ids, which a layer's two products share

    def _pack(self, parts: list[Matrix], bias: Tensor | None, linear_id: int) -> PackedWeight:
        formats = [part.format for part in parts if isinstance(part, QuantizedTensor)]
        if not formats or not all(map(self._passes_self_check, formats)):
            return super()._pack(parts, bias, linear_id)
        uploaded = [
            self.pack_vector(p) if isinstance(p, Tensor) else CudaMatrix.upload(p, self.device) for p in parts
        ]
        return QuantizedWeight(uploaded, bias, linear_id)

    def _stack(self, matrices: list[Matrix]) -> Any:
        """Keep experts quantised, as one tall matrix, if they all have one format and order of inputs."""
        if isinstance(matrices[0], QuantizedTensor) and self._passes_self_check(
            matrices[0].format, selfcheck.grouped_error
        ):
            tall, *others = fuse(matrices)
            if isinstance(tall, QuantizedTensor) and not others:
                return CudaMatrix.upload(tall, self.device)
        return super()._stack(matrices)

    def _passes_self_check(self, form: WeightFormat, check: Callable[..., float] | None = None) -> bool:
        try:
            error = (check or selfcheck.quantized_error)(form, self.device, self.activation_dtype)
            failure = None if error <= selfcheck.tolerance(self.activation_dtype) else f"is {error:.2%} off"
        except Exception as error:  # Triton may not support the GPU
            failure = f"failed with {error!r}"
        if failure:
            self._warn(f"In the self-check, the product with {form.bits}-bit weights {failure}.")
        return failure is None

    def embed(self, weight: TorchWeight | QuantizedWeight, token_ids: Sequence[int]) -> Tensor:
        if isinstance(weight, TorchWeight):
            return super().embed(weight, token_ids)
        ids = upload(token_ids, torch.long, self.device)
        rows: list[Tensor] = []
        for part in weight.parts:  # each gives a row for every id, of which the part that has the id wins
            nearest = ids.clamp(0, len(part) - 1)
            own = part[nearest] if isinstance(part, Tensor) else part.rows(nearest, self.activation_dtype)
            rows.append(torch.where((ids >= 0)[:, None], own, rows[-1]) if rows else own)
            ids = ids - len(part)
        return rows[-1]

    def pack_lora(self, layers: LoRALayers, num_linear_ids: int) -> CudaLoRA:
        return lora.pack(layers, num_linear_ids, self.device, self.activation_dtype)

    def capture_graphs(
        self, layers: LayerStack, hidden_size: int, max_model_len: int, num_directions: int = 0
    ) -> LayerStack:
        try:
            return CudaGraphRunner(
                layers, hidden_size, max_model_len, num_directions, self.device, self.activation_dtype
            )
        except RuntimeError as error:
            self.warnings.append(f"Decoding is slow, as its CUDA graphs could not be captured: {error!r}")
            return layers

    def build_metadata(self, spans: Sequence[Span]) -> CudaMetadata:
        return CudaMetadata.from_spans(spans, self.device)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return elementwise.rms_norm(x, weight, eps)

    def linear(
        self,
        x: Tensor,
        weight: TorchWeight | QuantizedWeight,
        metadata: CudaMetadata,
        residual: Tensor | None = None,
    ) -> Tensor:
        if not (weight.linear_id and metadata.rank):
            return _base_product(x, weight, residual)
        if metadata.has_dora and residual is not None:  # DoRA rescales the layer's output alone
            return residual.add_(self.linear(x, weight, metadata))
        with self._beside_next_kernels() as join:
            shrunk = lora.shrink(x, weight.linear_id, metadata)
        y = _base_product(x, weight, residual)
        join()
        lora.expand(shrunk, y, weight.linear_id, metadata)
        return y

    @contextmanager
    def _beside_next_kernels(self) -> Iterator[Callable[[], None]]:
        """In a CUDA graph, run the block's kernels on a branch, which the yielded function joins again."""
        if self.device.type != "cuda" or not torch.cuda.is_current_stream_capturing():
            yield lambda: None
            return
        main, branch = torch.cuda.current_stream(), self._branch
        branch.wait_stream(main)
        with torch.cuda.stream(branch):
            yield partial(main.wait_stream, branch)

    @cached_property
    def _branch(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(priority=-1)

    def select_experts(
        self, logits: Tensor, spec: RoutingSpec, bias: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        return experts.select_experts(logits, spec, bias)

    def grouped_linear(
        self, x: Tensor, weight: TorchGroupedWeight, ids: Tensor, metadata: CudaMetadata
    ) -> Tensor:
        if self._sorted is None or self._sorted[0] is not ids:
            self._sorted = ids, GroupTiles.from_ids(ids, weight.num_groups)
        _, tiles = self._sorted
        parts = [
            CudaMatrix(p.flatten(0, 1), x.shape[1]) if isinstance(p, Tensor) else p for p in weight.parts
        ]
        sizes = [len(part) // weight.num_groups for part in parts]
        y = x.new_empty(ids.numel(), sum(sizes))
        for part, columns in zip(parts, y.split(sizes, dim=1), strict=True):
            part.multiply(x, columns, False, tiles)
        if weight.bias is not None:
            y += weight.bias[ids.flatten()]
        if metadata.rank and metadata.has_grouped_lora:
            lora.expand(lora.shrink(x, weight.linear_id, metadata, ids), y, weight.linear_id, metadata, ids)
        return y

    def weighted_sum(self, y: Tensor, weights: Tensor, residual: Tensor | None) -> Tensor:
        return experts.weighted_sum(y, weights, residual)

    def causal_conv(
        self, x: Tensor, weights: Tensor, state: Tensor, metadata: CudaMetadata, silu: bool
    ) -> Tensor:
        return recurrent.causal_conv(x, weights, state, metadata, silu)

    def recurrent_scan(
        self,
        qkv: Tensor,
        gates: Tensor,
        parameters: Tensor,
        state: Tensor,
        spec: ScanSpec,
        metadata: CudaMetadata,
    ) -> Tensor:
        return recurrent.scan(qkv, gates, parameters, state, spec, metadata)

    def glu(self, gate_up: Tensor, activation: Activation = SILU) -> Tensor:
        return elementwise.glu(gate_up, activation)

    def steer(self, y: Tensor, directions: Tensor, metadata: CudaMetadata, project: bool) -> None:
        assert metadata.steering is not None
        elementwise.steer(y, directions, metadata.steering, project)

    def attention(
        self,
        qkv: Tensor,
        cache: TorchKVCache,
        metadata: CudaMetadata,
        qk_norm: Tensor | None = None,
        overrides: TokenOverrides = NO_OVERRIDES,
    ) -> Tensor:
        if cache.spec.sliding_window:
            metadata = metadata.windowed or metadata
        qk_norm = cache.qk_norm if qk_norm is None else qk_norm
        queries = rotate_and_store(qkv, cache, metadata, qk_norm, overrides.cos_sin)
        return paged_attention(queries, cache, metadata, overrides.last_keys)
