"""Runs the vision tower beside the engine's steps, so that no stream waits for another request's image."""

import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple, cast
from weakref import WeakKeyDictionary

from torch import Tensor

from app.engine.images.cache import SizedCache
from app.engine.prompt_images import PromptImages, PromptTile
from app.engine.request import EngineRequest
from app.errors import ModelFault
from app.lora.loading import TowerAdapter
from app.models.lora_weights import LoRAWeights

if TYPE_CHECKING:
    from app.models.vision.tower import VisionTower

MAX_FEATURE_BYTES = 2**29


class _Job(NamedTuple):
    key: bytes
    features: Future[Tensor]
    cancelled: threading.Event


class ImageEncoder:
    """Encodes the tiles that running sequences need, one at a time, and caches their features.

    The engine's thread calls `update`. The tower has a thread of its own, and is loaded for the first tile.
    """

    def __init__(self, load_tower: Callable[[], "VisionTower"]) -> None:
        # It is told of each period of work, and may sleep.
        self.after_work: Callable[[float, float], None] = lambda start, end: None
        self._load_tower = load_tower
        self._thread = ThreadPoolExecutor(1, "tower")
        self._features = SizedCache[Tensor](MAX_FEATURE_BYTES)
        self._loras = WeakKeyDictionary[TowerAdapter, LoRAWeights]()
        self._job: _Job | None = None
        self._num_encoded = 0

    def update(
        self,
        requests: Iterable[EngineRequest],
        wakeup: threading.Event,
        fail: Callable[[EngineRequest, Exception], None],
    ) -> bool:
        """Give running requests the features that are ready, and start the first tile that is missing.

        Returns whether any request can now go on, or has failed.
        """
        finished = self._finish_job()
        missing: dict[bytes, tuple[PromptTile, PromptImages]] = {}
        has_changed = False
        for request in requests:
            assert request.images
            sequence, was_waiting = request.sequence, request.sequence.awaits_images
            for tile, span in zip(request.images.tiles, sequence.images, strict=True):
                if span.end <= sequence.num_computed_tokens or sequence.is_restoring:
                    span.features = None
                elif span.features is None:
                    if finished and finished.key == tile.key and (error := finished.features.exception()):
                        fail(request, cast(Exception, error))
                        has_changed = True
                        break
                    span.features = self._features.get(tile.key)
                    if span.features is None:
                        missing.setdefault(tile.key, (tile, request.images))
            has_changed |= was_waiting and not sequence.awaits_images
        if self._job and self._job.key not in missing:
            self._job.cancelled.set()
        elif missing and not self._job:
            self._start_job(*next(iter(missing.values())), wakeup)
        return has_changed

    def stats(self) -> dict[str, int]:
        return {"image_tiles_encoded": self._num_encoded, "image_cache_bytes": self._features.size}

    def close(self) -> None:
        if self._job:
            self._job.cancelled.set()
        self._thread.shutdown()

    def _start_job(self, tile: PromptTile, images: PromptImages, wakeup: threading.Event) -> None:
        cancelled = threading.Event()
        self._job = _Job(
            tile.key, self._thread.submit(self._encode, tile, images.adapter, cancelled), cancelled
        )
        self._job.features.add_done_callback(lambda _: wakeup.set())

    def _finish_job(self) -> _Job | None:
        """Cache the features of a job that is done, and return that job unless it was cancelled."""
        if not (job := self._job) or not job.features.done():
            return None
        self._job = None
        if not job.features.exception():
            self._num_encoded += 1
            self._features.put(job.key, features := job.features.result(), features.nbytes)
        return None if job.cancelled.is_set() else job

    # The methods below run on the tower's thread.

    @cached_property
    def _tower(self) -> "VisionTower":
        return self._load_tower()

    def _encode(self, tile: PromptTile, adapter: TowerAdapter | None, cancelled: threading.Event) -> Tensor:
        tower = self._tower
        if adapter and adapter not in self._loras:
            self._loras[adapter] = adapter.pack(tower.kernels, tower.modules)
        start = time.monotonic()

        def between_layers() -> None:
            nonlocal start
            if cancelled.is_set():
                raise CancelledError
            self.after_work(start, time.monotonic())
            start = time.monotonic()

        features = tower.encode(tile.load(), self._loras[adapter] if adapter else None, between_layers)
        if len(features) != len(tile.positions):
            raise ModelFault(
                f"The vision tower gives {len(features)} tokens where the processor's settings ask for "
                f"{len(tile.positions)}."
            )
        return features
