"""The kernels for NVIDIA cards: cuBLAS for the base's products, and Triton for the rest.

No kernel's grid or arguments depend on which sequences or adapters are in a step. They read that from the
plan, which is what lets a CUDA graph be replayed for any of them.
"""

from collections.abc import Mapping, Sequence

import torch.nn.functional as F
from torch import Tensor

from app.kernels.cuda import attention, elementwise, lora, rotary
from app.kernels.cuda.graphs import Graphs
from app.kernels.cuda.lora import Lora
from app.kernels.cuda.plan import Plan
from app.kernels.interface import Layers, LowRank, Span
from app.kernels.tensors import KvCache, Matrix, TensorStorage


class CudaKernels(TensorStorage):
    name = "triton"
    keeps_logits = True

    def lora(self, pairs: Mapping[int, Sequence[LowRank]], sites: int) -> Lora:
        return lora.pack(pairs, sites, self.device, self.dtype)

    def record(self, layers: Layers, width: int, positions: int) -> Layers:
        try:
            return Graphs(layers, width, positions, self.device, self.dtype)
        except RuntimeError as error:
            self.warnings.append(f"Decoding is slow, as its CUDA graphs could not be captured: {error!r}")
            return layers

    def plan(self, spans: Sequence[Span]) -> Plan:
        return Plan.of(spans, self.device)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return elementwise.rms_norm(x, weight, eps)

    def linear(self, x: Tensor, matrix: Matrix, plan: Plan, add_to: Tensor | None = None) -> Tensor:
        if add_to is None:
            y = F.linear(x, matrix.weight, matrix.bias)
        else:
            y = add_to.addmm_(x, matrix.weight.T)
            if matrix.bias is not None:
                y.add_(matrix.bias)
        if matrix.site and plan.rank:
            lora.add_products(x, y, matrix.site, plan)
        return y

    def swiglu(self, gate_up: Tensor) -> Tensor:
        return elementwise.swiglu(gate_up)

    def attend(self, qkv: Tensor, cache: KvCache, plan: Plan, qk_norm: Tensor | None = None) -> Tensor:
        queries = rotary.rotate_and_store(qkv, cache, plan, cache.qk_norm if qk_norm is None else qk_norm)
        return attention.attend(queries, cache, plan)
