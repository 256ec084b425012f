"""Keeps each alias's requests, errors and latencies for as long as its split lasts, over restarts too."""

import asyncio
import math
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict

from app.metrics import Meter, SampleKey
from app.registry.catalog import AliasWeights
from app.sources.folders import write_atomically


class _SavedFigures(BaseModel):
    """The content of `alias_figures.json`."""

    model_config = ConfigDict(ser_json_inf_nan="constants")

    format: Literal[1] = 1
    splits: dict[str, AliasWeights] = {}
    samples: list[tuple[SampleKey, float]] = []


class AliasFigures:
    """Looks after the samples in the registry's meter that have an `alias` label.

    They are only statistics, so a file that cannot be read or written stops nothing.
    """

    def __init__(self, meter: Meter, state_dir: Path, aliases: Mapping[str, AliasWeights]) -> None:
        self._meter, self._path, self._saving = meter, state_dir / "alias_figures.json", asyncio.Lock()
        self._saved = _SavedFigures()
        with suppress(OSError, ValueError):
            self._saved = _SavedFigures.model_validate_json(self._path.read_bytes())
        self._splits = self._saved.splits
        meter.merge(dict(self._saved.samples))
        self.follow(aliases)

    def follow(self, aliases: Mapping[str, AliasWeights]) -> None:
        """Start the figures again for each alias whose split is no longer the one that they are of."""
        for name in self._splits.keys() | aliases.keys():
            if not _is_same_split(self._splits.get(name, {}), aliases.get(name, {})):
                self._meter.forget("alias", name)
        self._splits = dict(aliases)

    async def save(self) -> None:
        async with self._saving:
            samples = [sample for sample in self._meter.samples.items() if sample[0][0].startswith("alias_")]
            if samples != self._saved.samples:
                with suppress(OSError):
                    figures = _SavedFigures(splits=self._splits, samples=samples)
                    await asyncio.to_thread(write_atomically, self._path, figures.model_dump_json().encode())
                    self._saved = figures


def _is_same_split(first: AliasWeights, second: AliasWeights) -> bool:
    """Whether each target has the same share, as with 9 to 1 and 90 to 10."""
    return first.keys() == second.keys() and all(
        math.isclose(first[name] / sum(first.values()), second[name] / sum(second.values())) for name in first
    )
