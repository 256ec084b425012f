"""The ways to run a router's model that need no torch, and the router as it is served."""

import logging
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Self

from app.encoders.executor import ForwardExecutor
from app.encoders.logits import LogitHead
from app.encoders.micro_batches import FloatArray
from app.encoders.models.files import describe_error
from app.encoders.router.inputs import RouterBatch, RouterInput, RouterTokenizer
from app.encoders.router.onnx_graph import OnnxGraph
from app.encoders.router.served_heads import FittedHead
from app.encoders.runner import Runner
from app.errors import ModelFault
from app.messages import ModelInfo

logger = logging.getLogger(__name__)
RouterRunner = Callable[[RouterBatch], FloatArray]  # returns [batch_size, outputs], whatever the runtime


@dataclass(frozen=True)
class OnnxRunner:
    """Runs a router's model on ONNX Runtime."""

    graph: OnnxGraph

    def __call__(self, batch: RouterBatch) -> FloatArray:
        return self.graph.run(batch._asdict()).reshape(len(batch.features), -1)


@dataclass(frozen=True)
class ClassifierModel:
    """A router's model, ready to serve."""

    info: ModelInfo
    tokenizer: RouterTokenizer
    head: LogitHead | FittedHead
    buckets: list[int]
    token_budget: int  # of a micro-batch
    run: RouterRunner
    fallback: RouterRunner | None = None  # for when `run` fails while serving

    def max_batch_size(self, bucket: int) -> int:
        return max(1, self.token_budget // (bucket * self.tokenizer.spec.num_sequences))

    def running_eagerly(self, name: str, eager: RouterRunner, reason: str, error: Exception) -> Self:
        logger.error("Model '%s' runs eagerly, because %s.", name, reason, exc_info=error)
        warning = f"Running eagerly, because {reason}: {describe_error(error)}"
        info = replace(self.info, runtime="eager", warnings=(*self.info.warnings, warning))
        return replace(self, info=info, run=eager, fallback=None)


class BucketRunner(Runner[RouterInput]):
    """A runner that pads each input to a bucket, which is one of a few fixed lengths."""

    def __init__(self, name: str, model: ClassifierModel, executor: ForwardExecutor) -> None:
        super().__init__(executor)
        self._name, self.model = name, model

    def group(self, inputs: list[RouterInput]) -> Iterator[list[int]]:
        """Group the inputs by bucket, because more padding may change what a custom module returns."""
        buckets = list(map(self._bucket, inputs))
        order = sorted(range(len(inputs)), key=buckets.__getitem__)
        for bucket, group in groupby(order, key=buckets.__getitem__):
            indices, size = list(group), self.model.max_batch_size(bucket)
            for start in range(0, len(indices), size):
                yield indices[start : start + size]

    def execute(self, inputs: list[RouterInput]) -> Sequence[FloatArray]:
        try:
            return super().execute(inputs)
        except ModelFault:
            raise
        except Exception as error:
            raise ModelFault(f"Model '{self._name}' failed: {describe_error(error)}") from error

    def forward(self, inputs: list[RouterInput]) -> list[FloatArray]:
        batch = self.model.tokenizer.collate(inputs, self._bucket(inputs[0]))
        if fallback := self.model.fallback:
            try:
                return list(self.model.run(batch))
            except Exception as error:
                reason = "the compiled model failed while serving"
                self.model = self.model.running_eagerly(self._name, fallback, reason, error)
        return list(self.model.run(batch))

    def _bucket(self, item: RouterInput) -> int:
        return self.model.buckets[bisect_left(self.model.buckets, len(item))]
