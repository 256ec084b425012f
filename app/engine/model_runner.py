"""A model's weights at work, as the engine sees them: whole in this process, or split into stages."""

from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, Self

from torch import Tensor

from app.devices import dtype_name
from app.kernels.interface import Span
from app.lora.loading import Adapter, load_adapter
from app.memory import spare_card_bytes
from app.messages import AdapterFiles
from app.models.interface import Decoder, Logits

Pending = Future[Logits] | Future[Tensor]  # a step's logits, on the host or left on the device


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
    spare_bytes: int | None = None  # of its share of a card, beside the weights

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
            spare_card_bytes() if kernels.device.type == "cuda" else None,
        )


class Runner(Protocol):
    traits: Traits
    depth: int  # how many steps it can work on at once

    def allocate(self, positions: int, blocks: int) -> list[str]:
        """Returns the warnings of its kernels."""

    def start(self, tokens: Sequence[int], spans: Sequence[Span], wanted: list[int]) -> Pending:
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

    def allocate(self, positions: int, blocks: int) -> list[str]:
        self._decoder.allocate(positions, blocks)
        return self._decoder.kernels.warnings

    def start(self, tokens: Sequence[int], spans: Sequence[Span], wanted: list[int]) -> Pending:
        run = self._decoder.compute if self._decoder.kernels.keeps_logits else self._decoder.forward
        logits = Future[Any]()
        logits.set_result(run(tokens, spans, wanted))
        return logits

    def load_adapter(self, folder: Path, files: AdapterFiles) -> Adapter:
        return load_adapter(folder, self._decoder)

    def close(self) -> None:
        pass
