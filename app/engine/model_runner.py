"""The engine's interface to a model, which may run in this process or be split into pipeline stages."""

from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, Self

from torch import Tensor

from app.config import GeneratorConfig
from app.kernels.interface import Kernels
from app.kernels.memory import available_gpu_bytes, device_memory_bytes
from app.kernels.selection import kernels_for
from app.lora.loading import LoRAAdapter, load_adapter
from app.messages import AdapterFiles
from app.models.checkpoint import attention_spec, read_config
from app.models.interface import Decoder, Logits, ModelInput
from app.models.steering import steering_hooks
from app.quantization.formats import dtype_name
from app.sources.steering_files import Direction

LogitsFuture = Future[Logits] | Future[Tensor]  # a batch's logits, on the host or still on the GPU


@dataclass(frozen=True)
class DecoderSpec:
    """The facts about a loaded model that the engine needs to size its KV cache and its batches."""

    vocab_size: int
    max_model_len: int
    num_parameters: int  # that one forward pass reads
    block_size: int
    kv_bytes_per_token: int  # in all layers
    window_bytes_per_token: int  # in those with a sliding window
    sliding_window: int  # the widest, or 0
    state_bytes: int  # of one sequence's recurrent state
    devices: tuple[str, ...]
    dtype: str
    kv_dtype: str
    runtime: str
    memory_bytes: int  # of the device; of a GPU, only what the weights leave free
    available_bytes: int | None = None  # what the weights leave of the replica's share of a GPU

    @classmethod
    def from_decoder(cls, decoder: Decoder) -> Self:
        kernels, layers = decoder.kernels, decoder.attention_specs
        return cls(
            decoder.vocab_size,
            decoder.max_model_len,
            decoder.num_parameters,
            kernels.block_size,
            sum(layer.kv_bytes_per_token(kernels.kv_dtype) for layer in layers),
            sum(layer.kv_bytes_per_token(kernels.kv_dtype) for layer in layers if layer.sliding_window),
            max((layer.sliding_window or 0 for layer in layers), default=0),
            decoder.state_bytes,
            (kernels.device.type,),
            dtype_name(kernels.activation_dtype),
            dtype_name(kernels.kv_dtype),
            kernels.name,
            device_memory_bytes(kernels.device.type),
            available_gpu_bytes() if kernels.device.type == "cuda" else None,
        )


def checkpoint_kernels(config: GeneratorConfig, folder: Path, threads: int) -> Kernels:
    """Return the kernels for the model in a folder, in a dtype that it does not overflow."""
    model_config = read_config(folder)
    return kernels_for(config, threads, attention_spec(model_config), model_config.model_type)


def add_steering(decoder: Decoder, directions: list[Direction]) -> None:
    """Hook directions into the layers that a decoder holds."""
    decoder.add_hooks(steering_hooks(directions, decoder.kernels, decoder.layer_indices), len(directions))


class ModelRunner(Protocol):
    """A model that runs batches, and holds their KV tensors and LoRA weights."""

    spec: DecoderSpec
    max_in_flight: int  # how many batches it can work on at once

    def add_steering(self, directions: list[Direction]) -> None:
        """Give the model the directions that `Span.steering` scales. Call it before `allocate_kv_cache`."""

    def allocate_kv_cache(
        self, max_model_len: int, num_blocks: int, num_window_blocks: int = 0, num_states: int = 0
    ) -> list[str]:
        """Do `Decoder.allocate_kv_cache`, and return any warnings from the kernels."""

    def execute_model(self, inputs: ModelInput) -> LogitsFuture:
        """Start a forward pass. In every layer, it sees the KV of all passes that were started before it."""

    def load_adapter(self, folder: Path, files: AdapterFiles) -> LoRAAdapter:
        """Load an adapter, on any thread. Its memory is freed once nothing refers to its `lora`."""

    def rest(self) -> None:
        """Put the threads that compute to sleep until the next forward pass."""

    def stats(self) -> dict[str, int]: ...

    def close(self) -> None: ...


class LocalModelRunner:
    """A model runner that runs the whole model on its caller's thread."""

    max_in_flight = 1

    def __init__(self, decoder: Decoder) -> None:
        self.spec = DecoderSpec.from_decoder(decoder)
        self._decoder = decoder

    def add_steering(self, directions: list[Direction]) -> None:
        add_steering(self._decoder, directions)

    def allocate_kv_cache(
        self, max_model_len: int, num_blocks: int, num_window_blocks: int = 0, num_states: int = 0
    ) -> list[str]:
        self._decoder.allocate_kv_cache(max_model_len, num_blocks, num_window_blocks, num_states)
        return self._decoder.kernels.warnings

    def execute_model(self, inputs: ModelInput) -> LogitsFuture:
        decoder, logits = self._decoder, Future[Any]()
        forward = decoder.forward_on_device if decoder.kernels.samples_on_device else decoder.forward
        logits.set_result(forward(inputs))
        return logits

    def load_adapter(self, folder: Path, files: AdapterFiles) -> LoRAAdapter:
        return load_adapter(folder, self._decoder)

    def rest(self) -> None:
        self._decoder.kernels.rest()

    def stats(self) -> dict[str, int]:
        return self._decoder.kernels.stats()

    def close(self) -> None:
        self._decoder.kernels.close()
