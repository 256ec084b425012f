"""The CUDA backend, which calls cuBLAS and the Triton kernels."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor

from app.kernels.cuda import elementwise, lora
from app.kernels.cuda.attention import paged_attention, rotate_and_store
from app.kernels.cuda.graphs import CudaGraphRunner
from app.kernels.cuda.lora import CudaLoRA
from app.kernels.cuda.metadata import CudaMetadata
from app.kernels.interface import LayerStack, LoRALayers, Span
from app.kernels.torch_storage import TorchKVCache, TorchStorage, TorchWeight


class CudaKernels(TorchStorage):
    """The backend for NVIDIA GPUs: cuBLAS for the base model's matmuls, and Triton for the rest.

    No kernel's grid or arguments depend on which sequences or adapters are in a step. Kernels read those from
    the batch metadata, so one CUDA graph can be replayed for any of them.
    """

    name = "triton"
    samples_on_device = True

    def pack_lora(self, layers: LoRALayers, num_linear_ids: int) -> CudaLoRA:
        return lora.pack(layers, num_linear_ids, self.device, self.activation_dtype)

    def capture_graphs(self, layers: LayerStack, hidden_size: int, max_model_len: int) -> LayerStack:
        try:
            return CudaGraphRunner(layers, hidden_size, max_model_len, self.device, self.activation_dtype)
        except RuntimeError as error:
            self.warnings.append(f"Decoding is slow, as its CUDA graphs could not be captured: {error!r}")
            return layers

    def build_metadata(self, spans: Sequence[Span]) -> CudaMetadata:
        return CudaMetadata.from_spans(spans, self.device)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return elementwise.rms_norm(x, weight, eps)

    def linear(
        self, x: Tensor, weight: TorchWeight, metadata: CudaMetadata, residual: Tensor | None = None
    ) -> Tensor:
        if residual is None:
            y = F.linear(x, weight.data, weight.bias)
        else:
            y = residual.addmm_(x, weight.data.T)
            if weight.bias is not None:
                y.add_(weight.bias)
        if weight.linear_id and metadata.rank:
            lora.add_lora(x, y, weight.linear_id, metadata)
        return y

    def swiglu(self, gate_up: Tensor) -> Tensor:
        return elementwise.swiglu(gate_up)

    def attention(
        self, qkv: Tensor, cache: TorchKVCache, metadata: CudaMetadata, qk_norm: Tensor | None = None
    ) -> Tensor:
        queries = rotate_and_store(qkv, cache, metadata, cache.qk_norm if qk_norm is None else qk_norm)
        return paged_attention(queries, cache, metadata)
