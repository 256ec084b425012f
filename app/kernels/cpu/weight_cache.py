"""The cache of packed weights on disk. Weights are mapped from it, so replicas on a node share their pages.

An entry is a `.npy` file for each part of a weight, and a manifest, which is written last.
"""

import json
import logging
import tempfile
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import torch

from app.kernels.cpu.linear import Part
from app.kernels.cpu.panels import Panels
from app.kernels.cpu.quantized.product import Program, QuantizedPanels
from app.kernels.cpu.tiles import LAYOUTS
from app.quantization.formats import WeightFormat
from app.sources import cache_folder, fingerprint
from app.sources.folders import write_atomically

logger = logging.getLogger(__name__)
VERSION = 1  # increment it when the same checkpoint would be packed differently

Compiler: TypeAlias = Callable[[WeightFormat], Program]


def load_or_pack(
    model: str, key: Sequence[object], pack: Callable[[], list[Part]], compiler: Compiler
) -> list[Part]:
    """Return a weight's parts from the cache. If they are missing or damaged, pack and save them first."""
    name = Path(model, fingerprint([], VERSION, *key))
    with suppress(OSError, EOFError, ValueError, KeyError, TypeError):
        return _load(cache_folder("weights") / name, compiler)
    parts = pack()
    try:
        _save(entry := cache_folder("weights") / name, parts)
        return _load(entry, compiler)
    except (OSError, ValueError) as error:  # a cache that cannot be written only costs time
        logger.warning("A packed weight was not cached: %s", error)
        return parts


def _load(entry: Path, compiler: Compiler) -> list[Part]:
    parts: list[Part] = []
    for index, info in enumerate(json.loads(entry.with_suffix(".json").read_bytes())):
        data = np.asarray(np.load(entry.with_suffix(f".{index}.npy"), mmap_mode="c"))
        # This also touches every page, so that the first request does not wait for the disk.
        if info.pop("checksum") != _checksum(data, info):
            raise ValueError(f"{entry} is damaged")
        if "layout" in info:
            panels = torch.from_numpy(data).view(LAYOUTS[info["layout"]].dtype)
            parts.append(Panels(panels, info["layout"], info["out_features"]))
        else:
            form = WeightFormat(**info["format"] | {"codebook": tuple(info["format"]["codebook"])})
            order = None if info["order"] is None else np.array(info["order"])
            parts.append(QuantizedPanels.from_packed(data, compiler(form), info["shape"], order))
    return parts


def _save(entry: Path, parts: list[Part]) -> None:
    entry.parent.mkdir(exist_ok=True)
    manifest = []
    for index, part in enumerate(parts):
        info: dict[str, Any]
        if isinstance(part, Panels):
            data, info = part.data.view(torch.uint8).numpy(), {"layout": part.layout}
            info["out_features"] = part.out_features
        else:
            data, info = part.data, {"format": part.format._asdict()}
            info["shape"] = part.out_features, part.in_features
            info["order"] = None if part.order is None else part.order.tolist()
        with tempfile.TemporaryDirectory(prefix="unfinished-", dir=entry.parent) as scratch:
            np.save(staging := Path(scratch, "part.npy"), data)
            staging.replace(
                entry.with_suffix(f".{index}.npy")
            )  # another process may have the old file mapped
        manifest.append(info | {"checksum": _checksum(data, info)})
    write_atomically(entry.with_suffix(".json"), json.dumps(manifest).encode())


def _checksum(data: Any, info: dict[str, Any]) -> int:
    return zlib.crc32(data, zlib.crc32(json.dumps([info, data.shape]).encode()))
