"""A model split by layers. This end of it holds no weights: it tells the stages what to load and to run."""

import math
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, count
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

from app.config import GeneratorConfig, name_layers
from app.engine.model_runner import Traits
from app.engine.pipeline.hosts import Hosts, Result
from app.engine.pipeline.layout import split_layers
from app.engine.pipeline.stage import Stage, Work
from app.errors import LoadError
from app.kernels.interface import Span
from app.lora.loading import Adapter
from app.messages import AdapterFiles
from app.models.checkpoint import checkpoint_fingerprint, read_config
from app.models.interface import Logits


@dataclass(frozen=True)
class _Claim:
    """Stands for an adapter's weights, which the stages keep for as long as this lives."""

    key: int


class Pipeline:
    def __init__(self, config: GeneratorConfig, folder: Path, hosts: Hosts) -> None:
        split = split_layers(read_config(folder), config.pipeline_stages)
        loading = [hosts.load(index, layers) for index, layers in enumerate(split)]
        checkpoint = checkpoint_fingerprint(folder)
        self.stages = {
            name_layers(layers): each.result() for layers, each in zip(split, loading, strict=True)
        }
        for layers, stage in self.stages.items():
            if stage.checkpoint != checkpoint:
                raise LoadError(f"The stage of layers {layers} has other files in {config.source}.")

        self.traits = _joined({layers: stage.traits for layers, stage in self.stages.items()})
        self.depth = len(split)
        self._hosts = hosts
        self._steps, self._keys = count(), count()
        self._unclaimed = SimpleQueue[int]()  # a finaliser may run anywhere, so it only leaves a note

    def allocate(self, positions: int, blocks: int) -> list[str]:
        return list(chain(*self._on_all(Stage.allocate, positions, blocks, self.traits.block_size)))

    def start(self, tokens: Sequence[int], spans: Sequence[Span], wanted: list[int]) -> Future[Logits]:
        self._drop_unclaimed()
        # The scheduler goes on changing a sequence's list of blocks.
        sent = [replace(span, blocks=list(span.blocks), lora=span.lora and span.lora.key) for span in spans]
        return self._hosts.relay(Work(next(self._steps), list(tokens), sent, wanted))

    def load_adapter(self, folder: Path, files: AdapterFiles) -> Adapter:
        wait(self._drop_unclaimed())  # they were evicted to make room for this one
        claim = _Claim(next(self._keys))
        give_up = weakref.finalize(claim, self._unclaimed.put, claim.key)
        try:
            shares = self._on_all(Stage.load_adapter, claim.key, files)
        except BaseException:
            give_up()  # the traceback would keep the claim, and with it the shares that did load
            raise
        return replace(shares[-1], lora=claim, nbytes=sum(share.nbytes for share in shares))

    def close(self) -> None:
        self._hosts.close()

    def _on_all(self, method: Callable[..., Result], *args: Any) -> list[Result]:
        calls = [self._hosts.call(index, method, *args) for index in range(self.depth)]
        wait(calls)  # before any error is raised, or what a slow stage then loads would never be dropped
        return [call.result() for call in calls]

    def _drop_unclaimed(self) -> list[Future[None]]:
        drops = []
        with suppress(Empty):
            while True:
                key = self._unclaimed.get_nowait()
                drops += [self._hosts.call(index, Stage.drop_adapter, key) for index in range(self.depth)]
        return drops


def _joined(stages: dict[str, Traits]) -> Traits:
    parts = list(stages.values())
    by_layer = ", ".join(f"{part.dtype} in layers {layers}" for layers, part in stages.items())
    kv_bytes = sum(part.kv_bytes_per_token for part in parts)
    # Every stage holds every token, so the one with the least room decides.
    room = [part.spare_bytes // part.kv_bytes_per_token for part in parts if part.spare_bytes is not None]
    return replace(
        parts[0],
        weights=sum(part.weights for part in parts),
        block_size=math.lcm(*(part.block_size for part in parts)),
        kv_bytes_per_token=kv_bytes,
        spare_bytes=min(room) * kv_bytes if len(room) == len(parts) else None,
        devices=tuple(dict.fromkeys(device for part in parts for device in part.devices)),
        dtype=parts[0].dtype if len({part.dtype for part in parts}) == 1 else by_layer,
        runtime="+".join(dict.fromkeys(part.runtime for part in parts)),
    )
