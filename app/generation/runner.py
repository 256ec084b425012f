"""A model's weights at work, as the engine sees them: whole in this process, or split into stages."""

from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, Self

from app.devices import dtype_name
from app.generation.adapters import Adapter, load_adapter
from app.generation.decoder import Decoder, Logits
from app.kernels.interface import Span
from app.messages import AdapterFiles


@dataclass(frozen=True)
class Traits:
    vocab_size: int
    positions: int
    weights: int  # how many a step reads
    block_size: int
    kv_bytes_per_token: int
    devices: tuple[str, ...]
    dtype: str
    runtime: str

    @classmethod
    def of(cls, decoder: Decoder) -> Self:
        kernels = decoder.kernels
        return cls(
            decoder.vocab_size,
            decoder.positions,
            decoder.weights,
            kernels.block_size,
            decoder.kv_values_per_token * kernels.dtype.itemsize,
            (kernels.device.type,),
            dtype_name(kernels.dtype),
            kernels.name,
        )


class Runner(Protocol):
    traits: Traits
    depth: int  # how many steps it can work on at once

    def allocate(self, positions: int, blocks: int) -> None: ...

    def start(self, tokens: Sequence[int], spans: Sequence[Span], wanted: list[int]) -> Future[Logits]:
        """Begin a `Decoder.forward`. In every layer, a step finds the KV of all that were begun before it."""

    def load_adapter(self, folder: Path, files: AdapterFiles) -> Adapter:
        """On any thread. Its memory is freed once nothing refers to its `lora`."""

    def close(self) -> None: ...


class Whole:
    """A decoder that runs on its caller's thread."""

    depth = 1

    def __init__(self, decoder: Decoder) -> None:
        self.traits = Traits.of(decoder)
        self._decoder = decoder

    def allocate(self, positions: int, blocks: int) -> None:
        self._decoder.allocate(positions, blocks)

    def start(self, tokens: Sequence[int], spans: Sequence[Span], wanted: list[int]) -> Future[Logits]:
        logits = Future[Logits]()
        logits.set_result(self._decoder.forward(tokens, spans, wanted))
        return logits

    def load_adapter(self, folder: Path, files: AdapterFiles) -> Adapter:
        return load_adapter(folder, self._decoder)

    def close(self) -> None:
        pass
