"""The ways to run a router's model that need no torch, and the router as it is served."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

from app.encoders.micro_batches import FloatArray
from app.encoders.models.files import describe_error
from app.encoders.onnx_graph import OnnxGraph
from app.encoders.router.inputs import RouterBatch, RouterTokenizer
from app.encoders.router.served_heads import FittedHead, LogitHead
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
