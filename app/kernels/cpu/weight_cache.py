"""The cache of packed weights on disk. Weights are mapped from it, so replicas on a node share their pages.

An entry is a `.npy` file for each part of a weight, and a manifest, which is written last.
"""

import json
import logging
import mmap
import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from app.kernels.cpu.linear import Part
from app.kernels.cpu.panels import Panels
from app.kernels.cpu.quantized.product import Program, QuantizedPanels
from app.kernels.cpu.tiles import LAYOUTS
from app.quantization.formats import WeightFormat
from app.sources import cache_entry, fingerprint, hold
from app.sources.caches import MAX_IDLE_S, checksum, delete_entry
from app.sources.folders import staged

logger = logging.getLogger(__name__)
# The errors of a missing or damaged entry.
UNREADABLE = (OSError, EOFError, ValueError, LookupError, TypeError, AttributeError, OverflowError)
VERSION = 1  # increment it when the same checkpoint would be packed differently

Bytes: TypeAlias = NDArray[np.uint8]
PartInfo: TypeAlias = dict[str, Any]
Compiler: TypeAlias = Callable[[WeightFormat], Program]


def load_or_pack(
    model: str, key: Sequence[object], pack: Callable[[], list[Part]], compiler: Compiler
) -> list[Part]:
    """Return a weight's parts from the cache. If they are missing or damaged, pack and save them first."""
    with suppress(Exception):  # NumPy fails on a damaged header in many ways
        return _load(entry_path(model, key), compiler)
    parts = pack()
    try:
        _save(entry := entry_path(model, key), parts)
        return _load(entry, compiler)
    except (OSError, ValueError) as error:  # a cache that cannot be written only costs time
        logger.warning("A packed weight was not cached: %s", error)
        return parts


def entry_path(model: str, key: Sequence[object]) -> Path:
    """Return the path of an entry's files, without their suffixes, and mark it as used."""
    _drop_stale_entries(folder := hold(cache_entry("weights", model)))
    entry = folder / fingerprint([], VERSION, *key)
    with suppress(OSError):
        os.utime(entry.with_suffix(".json"))
    return entry


@cache
def _drop_stale_entries(folder: Path) -> None:
    """Delete, once in a process, what a model has long been loaded without: other releases' or settings'."""
    with suppress(OSError):
        files, used = list(folder.iterdir()), dict[str, float]()
        for file in files:
            name = file.name.partition(".")[0]
            used[name] = max(used.get(name, 0), file.stat().st_mtime)
        # Another replica may be in the middle of its load, so the last hour does not count.
        last_load = max((each for each in used.values() if each < time.time() - 3600), default=0)
        for file in files:
            if used[file.name.partition(".")[0]] < last_load - MAX_IDLE_S:
                delete_entry(file)


def serialize(part: Part) -> tuple[Bytes, PartInfo]:
    """Return a part's bytes, and what else `deserialize` needs, which JSON can hold."""
    if isinstance(part, Panels):
        return part.data.view(torch.uint8).numpy(), {"layout": part.layout, "out_features": part.out_features}
    order = None if part.order is None else part.order.tolist()
    shape = part.out_features, part.in_features
    return part.data, {"format": part.format._asdict(), "shape": shape, "order": order}


def deserialize(data: Bytes, info: PartInfo, compiler: Compiler) -> Part:
    """Return a part that uses the memory of `data`."""
    if "layout" in info:
        panels = torch.from_numpy(data).view(LAYOUTS[info["layout"]].dtype)
        return Panels(panels, info["layout"], info["out_features"])
    order = None if info["order"] is None else np.array(info["order"])
    return QuantizedPanels.from_packed(data, compiler(weight_format(info)), info["shape"], order)


def weight_format(info: PartInfo) -> WeightFormat:
    return WeightFormat(**info["format"] | {"codebook": tuple(info["format"]["codebook"])})


def part_checksum(data: Bytes, info: object) -> int:
    return checksum(data.data, json.dumps([info, data.shape]).encode())


def save_manifest(entry: Path, manifest: object) -> None:
    with staged(entry.with_suffix(".json")) as path:
        path.write_text(json.dumps(manifest))


def prefer_huge_pages(mapping: mmap.mmap) -> None:
    """Ask Linux to read a mapped file into huge pages, from which decoding is some percent faster."""
    with suppress(AttributeError, OSError):
        mapping.madvise(mmap.MADV_HUGEPAGE)


def _load(entry: Path, compiler: Compiler) -> list[Part]:
    parts = []
    for index, info in enumerate(json.loads(entry.with_suffix(".json").read_bytes())):
        mapped = np.load(entry.with_suffix(f".{index}.npy"), mmap_mode="c")
        prefer_huge_pages(mapped.base)
        data = np.asarray(mapped)
        # This also touches every page, so that the first request does not wait for the disk.
        if info.pop("checksum") != part_checksum(data, info):
            raise ValueError(f"{entry} is damaged")
        parts.append(deserialize(data, info, compiler))
    if not parts:
        raise ValueError(f"{entry} is empty")
    return parts


def _save(entry: Path, parts: list[Part]) -> None:
    manifest = []
    for index, (data, info) in enumerate(map(serialize, parts)):
        with staged(entry.with_suffix(f".{index}.npy")) as path, path.open("wb") as file:
            np.save(file, data)
        manifest.append(info | {"checksum": part_checksum(data, info)})
    save_manifest(entry, manifest)
