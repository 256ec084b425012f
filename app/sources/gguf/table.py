"""Reads the start of a GGUF file from a stream. The libraries' readers need the whole file on disk."""

import math
import struct
from typing import Any, BinaryIO

from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFValueType

# The struct code of each type of value, by its number. Strings and arrays have none.
_CODES = "BbHhIif?  Qqd"
_CONFIG_KEYS = {  # from GGUF's to transformers'
    "embedding_length": "hidden_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "full_attention_interval": "full_attention_interval",
}


class _HeaderReader:
    """Reads GGUF's values in turn, up to a limit."""

    def __init__(self, file: BinaryIO, max_bytes: int) -> None:
        self._file, self._left = file, max_bytes

    def bytes(self, count: int) -> bytes:
        self._left -= count
        if self._left < 0 or len(data := self._file.read(count)) < count:
            raise ValueError("it is damaged or cut short")
        return data

    def numbers(self, code: str, count: int) -> list[Any]:
        return list(struct.unpack(f"<{count}{code}", self.bytes(count * struct.calcsize(f"<{code}"))))

    def integer(self, nbytes: int) -> int:
        return int.from_bytes(self.bytes(nbytes), "little")

    def string(self) -> str:
        return self.bytes(self.integer(8)).decode(errors="replace")

    def value(self, kind: int) -> Any:
        """Return a value of a type. An array of anything but numbers, such as a vocabulary, is skipped."""
        if kind == GGUFValueType.STRING:
            return self.string()
        if kind != GGUFValueType.ARRAY:
            return self.numbers(_CODES[kind], 1)[0]
        kind, count = self.integer(4), self.integer(8)
        if _CODES[kind].strip():
            return self.numbers(_CODES[kind], count)
        for _ in range(count):
            if kind == GGUFValueType.STRING:
                self.bytes(self.integer(8))
            else:
                self.value(kind)
        return None


def read_gguf_table(
    file: BinaryIO, max_bytes: int
) -> tuple[dict[str, Any], list[tuple[str, list[int], str, int]]]:
    """Return the model's sizes under transformers' keys, and each tensor's name, shape, type and bytes."""
    read = _HeaderReader(file, max_bytes)
    if read.bytes(4) != b"GGUF" or read.integer(4) not in (2, 3):
        raise ValueError("it is no GGUF file of version 2 or 3")
    num_tensors, num_keys = read.numbers("Q", 2)
    metadata = {read.string(): read.value(read.integer(4)) for _ in range(num_keys)}
    tensors = []
    for _ in range(num_tensors):
        name, shape = read.string(), read.numbers("Q", read.integer(4))[::-1]
        kind, _ = GGMLQuantizationType(read.integer(4)), read.integer(8)
        block_size, block_bytes = GGML_QUANT_SIZES[kind]
        tensors.append((name, shape, kind.name, math.prod(shape) // block_size * block_bytes))

    architecture = metadata.get("general.architecture")
    own = {key.removeprefix(f"{architecture}."): value for key, value in metadata.items()}
    config = {theirs: own[key] for key, theirs in _CONFIG_KEYS.items() if key in own}
    num_layers = own.get("block_count", 0) - own.get("nextn_predict_layers", 0)
    return config | {"gguf_architecture": architecture, "num_hidden_layers": num_layers}, tensors
