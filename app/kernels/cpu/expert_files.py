"""Packed experts in the cache of packed weights. One file holds one projection of all of a layer's experts.

Each expert is a record of whole pages, so that it can be read alone. A manifest describes the records.
"""

import json
import logging
import mmap
import os
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from app.errors import LoadError, ModelFault
from app.kernels.cpu.linear import Part
from app.kernels.cpu.weight_cache import (
    UNREADABLE,
    Bytes,
    Compiler,
    deserialize,
    entry_path,
    part_checksum,
    prefer_huge_pages,
    save_manifest,
    serialize,
    weight_format,
)
from app.sources.folders import staged

logger = logging.getLogger(__name__)
Packer = Callable[[], list[Part]]  # reads one expert from the checkpoint, and packs it
SUFFIX = ".experts"
_WRITE_BYTES = 2**25  # Linux caches a file in huge pages if it is written in large pieces


class ExpertFile:
    """An open file of packed experts. A record's checksum is verified when it is first read."""

    def __init__(self, entry: Path, compiler: Compiler) -> None:
        self.entry, self._compiler = entry, compiler
        self._records: list[dict[str, Any]] = json.loads(entry.with_suffix(".json").read_bytes())
        self._descriptor = os.open(entry.with_suffix(SUFFIX), os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self._unverified = set(range(len(self)))
        self.record_bytes: int = max(record["size"] for record in self._records)
        self.max_parts = max(len(record["parts"]) for record in self._records)
        self.out_features: int = self._records[0]["out_features"]
        if os.fstat(self._descriptor).st_size != sum(record["size"] for record in self._records):
            raise ValueError(f"{entry} has been cut short")
        for *_, info in (part for record in self._records for part in record["parts"]):
            if "format" in info:  # compile it now, and not on several reading threads at once
                compiler(weight_format(info))

    def __len__(self) -> int:
        return len(self._records)

    def map_all(self) -> list[list[Part]]:
        """Map the file, and return each expert's parts. Verifying them touches every page."""
        prefer_huge_pages(mapping := mmap.mmap(self._descriptor, 0, access=mmap.ACCESS_COPY))
        data = np.frombuffer(mapping, np.uint8)
        return [self._parts(expert, data[record["offset"] :]) for expert, record in enumerate(self._records)]

    def read(self, expert: int, buffer: Bytes) -> list[Part]:
        """Read one expert into `buffer`, and return its parts. Any thread may call this."""
        record = self._records[expert]
        try:
            if (
                os.preadv(self._descriptor, [buffer[: record["size"]].data], record["offset"])
                != record["size"]
            ):
                raise ValueError("its file has been cut short")
            return self._parts(expert, buffer)
        except UNREADABLE as error:
            self.entry.with_suffix(".json").unlink(missing_ok=True)
            raise ModelFault(f"Cannot read an expert: {error}. Load the model again to repack it.") from error

    def _parts(self, expert: int, data: Bytes) -> list[Part]:
        record = self._records[expert]
        if expert in self._unverified:
            if part_checksum(data[: record["size"]], record["parts"]) != record["checksum"]:
                raise ValueError(f"{self.entry} is damaged")
            self._unverified.discard(expert)
        return [
            deserialize(data[start:end].reshape(shape), info, self._compiler)
            for start, end, shape, info in record["parts"]
        ]


def open_or_pack(
    model: str, key: Sequence[object], packers: Sequence[Packer], compiler: Compiler
) -> ExpertFile:
    """Open the file of some experts, to read them as they are needed. If it is missing, write it first."""
    with suppress(*UNREADABLE):
        return ExpertFile(entry_path(model, key), compiler)
    try:
        _save(entry := entry_path(model, key), packers)
        return ExpertFile(entry, compiler)
    except OSError as error:
        raise LoadError(f"`expert_cache_gb` needs the packed experts on disk, but: {error}") from error


def map_or_pack(
    model: str, key: Sequence[object], packers: Sequence[Packer], compiler: Compiler
) -> list[list[Part]]:
    """Return each expert's parts from the cache. If they are missing or damaged, pack and save them first."""
    with suppress(*UNREADABLE):
        return ExpertFile(entry_path(model, key), compiler).map_all()
    try:
        _save(entry := entry_path(model, key), packers)
        return ExpertFile(entry, compiler).map_all()
    except (OSError, ValueError) as error:  # a cache that cannot be written only costs time
        logger.warning("Packed experts were not cached: %s", error)
        return [pack() for pack in packers]


def _save(entry: Path, packers: Sequence[Packer]) -> None:
    """Pack and write one expert at a time, because all of them may not fit in memory."""
    records = []
    with staged(entry.with_suffix(SUFFIX)) as path, path.open("wb", _WRITE_BYTES) as file:
        for pack in packers:
            parts, data, described = pack(), bytearray(), []
            for array, info in map(serialize, parts):
                described.append((len(data), len(data) + array.nbytes, array.shape, info))
                data += array.tobytes() + bytes(-array.nbytes % mmap.PAGESIZE)
            record = {"offset": file.tell(), "size": len(data), "parts": described}
            record["checksum"] = part_checksum(np.frombuffer(data, np.uint8), described)
            records.append(record | {"out_features": sum(part.out_features for part in parts)})
            file.write(data)
    save_manifest(entry, records)
