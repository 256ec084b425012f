"""Lists a checkpoint's tensors from the headers of its files, without torch and without downloading them."""

import json
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from app.errors import LoadError
from app.sources.resolve import gguf_parts, is_downloaded, is_gguf, open_file

MAX_HEADER_BYTES, _MAX_JSON_BYTES = 2**28, 2**25
_WEIGHTS = "model.safetensors"


class TensorEntry(NamedTuple):
    """A tensor as its file describes it."""

    name: str
    shape: list[int]
    type: str  # safetensors' dtype, or a GGUF type
    nbytes: int

    @property
    def numel(self) -> int:
        return math.prod(self.shape)


class TensorTable(NamedTuple):
    """A checkpoint's tensors, and its `config.json` or what a GGUF file has of that."""

    config: dict[str, Any]
    tensors: list[TensorEntry]


def read_tensor_table(source: str, revision: str | None) -> TensorTable:
    """Read the table of a folder, a hub model or a GGUF file, or raise a `LoadError`."""
    try:
        if not is_gguf(source):
            is_cached = is_downloaded(source, revision)  # it then needs no network
            return _read_safetensors(partial(open_file, source, revision, cached_only=is_cached))
        from app.sources.gguf.table import read_gguf_table  # a router's process is better off without gguf

        tables = []
        for part in gguf_parts(source):
            with open_file(part, revision) as file:
                tables.append(read_gguf_table(file, MAX_HEADER_BYTES))
        return TensorTable(tables[0][0], [TensorEntry(*each) for _, tensors in tables for each in tensors])
    except LoadError:
        raise
    except FileNotFoundError as error:
        raise LoadError(f"It has no {Path(error.filename).name}.") from error
    except Exception as error:  # a damaged header fails in many ways
        raise LoadError(f"Cannot read the headers of {source}: {error}.") from error


def _read_safetensors(open_named: Callable[[str], BinaryIO]) -> TensorTable:
    def read_json(name: str) -> Any:
        with open_named(name) as file:
            return json.loads(file.read(_MAX_JSON_BYTES))

    def read_header(name: str) -> list[TensorEntry]:
        with open_named(name) as file:
            header = json.loads(file.read(min(int.from_bytes(file.read(8), "little"), MAX_HEADER_BYTES)))
        header.pop("__metadata__", None)
        spans = ((key, each, *each["data_offsets"]) for key, each in header.items())
        return [
            TensorEntry(key, each["shape"], each["dtype"], end - start) for key, each, start, end in spans
        ]

    config = dict(read_json("config.json"))
    try:
        return TensorTable(config, read_header(_WEIGHTS))
    except FileNotFoundError as missing:
        try:
            shards = set(read_json(f"{_WEIGHTS}.index.json")["weight_map"].values())
        except FileNotFoundError:
            raise missing from None
    with ThreadPoolExecutor(8) as pool:
        return TensorTable(config, [each for header in pool.map(read_header, shards) for each in header])
