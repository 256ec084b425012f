"""Reads the metadata of a GGUF file."""

from pathlib import Path
from typing import Any

from gguf import GGUFReader
from transformers.integrations.gguf.reader import read_gguf_metadata

Fields = dict[str, Any]

# Settings that llama.cpp stores as tensors.
ROPE_TENSORS = {"rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight"}


class GgufHeader:
    """The metadata and tensor names of a GGUF model. Its keys are relative to the architecture's prefix."""

    def __init__(self, file: Path, *further_parts: Path) -> None:
        self.file, self.files = file, (file, *further_parts)
        self.metadata, names = read_gguf_metadata(str(file), ("tokenizer.ggml.tokens",))
        self.tensors = {
            *names,
            *(tensor.name for part in further_parts for tensor in GGUFReader(part).tensors),
        }
        self.architecture: str = self.metadata["general.architecture"]
        self._read: set[str] = set()

    def __getitem__(self, key: str) -> Any:
        if (value := self.get(key)) is None:
            raise ValueError(f"its metadata lacks {self.architecture}.{key}")
        return value

    def get(self, key: str, default: Any = None) -> Any:
        self._read.add(key)
        return self.metadata.get(f"{self.architecture}.{key}", default)

    def unread(self) -> Fields:
        """Return the architecture's settings that nobody has asked for."""
        parts = [(*key.partition("."), value) for key, value in self.metadata.items()]
        return {
            key: value
            for owner, _, key, value in parts
            if owner == self.architecture and key not in self._read
        }

    @property
    def num_layers(self) -> int:
        """The number of layers, without those for multi-token prediction."""
        return int(self["block_count"] - self.get("nextn_predict_layers", 0))

    def by_layer(self, key: str) -> list[Any]:
        """Return a setting that a file has either once or for each layer."""
        value = self[key]
        return list(value[: self.num_layers]) if isinstance(value, list) else [value] * self.num_layers

    def tokenizer(self, key: str) -> Any:
        return self.metadata.get(f"tokenizer.ggml.{key}")

    def rope_factors(self) -> dict[str, list[float]]:
        if not self.tensors & ROPE_TENSORS:
            return {}  # early, because GGUFReader takes seconds
        tensors = [tensor for file in self.files for tensor in GGUFReader(file).tensors]
        return {tensor.name: tensor.data.tolist() for tensor in tensors if tensor.name in ROPE_TENSORS}
