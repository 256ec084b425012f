"""The task of a router, which gives each text a probability for each label."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from app.encoders.logits import LogitHead
from app.encoders.micro_batches import FloatArray
from app.encoders.router.examples import MAX_FEATURE
from app.encoders.router.inputs import RouterInput, RouterTokenizer
from app.encoders.router.served_heads import FittedHead
from app.encoders.runner import EncoderRow, Runner
from app.encoders.tasks import Task
from app.errors import InvalidRequest
from app.messages import Classification, ClassifyRequest, ModelInfo


@dataclass
class RouterTask(Task):
    """Classifies texts, each with the conversation's history and some features if the head takes those."""

    info: ModelInfo
    runner: Runner[Any]
    tokenizer: RouterTokenizer
    head: LogitHead | FittedHead

    request_types, purpose = (ClassifyRequest,), "classifies single texts"

    def tokenize(self, request: ClassifyRequest) -> Sequence[Any]:
        if not request.texts:
            raise InvalidRequest("There is no text to classify.", "input")
        if len(request.features) not in (0, self.info.features):
            raise InvalidRequest(
                f"Model '{request.target.model}' takes {self.info.features or 'no'} features, "
                f"and the request has {len(request.features)}.",
                "features",
            )
        if not all(abs(feature) <= MAX_FEATURE for feature in request.features):
            raise InvalidRequest(f"Features must be numbers within ±{MAX_FEATURE}.", "features")
        return self.tokenizer.encode(request.texts, request.history, request.features, bool(request.truncate))

    def finish(
        self, request: ClassifyRequest, inputs: Sequence[RouterInput | EncoderRow], outputs: list[FloatArray]
    ) -> Classification:
        count, info = len(request.texts), self.info
        stacked = np.stack(outputs).reshape(count, -1)
        if isinstance(self.head, LogitHead):
            scores, logits = self.head.scores(stacked), stacked
        else:
            features = np.array(
                [request.features or self.tokenizer.spec.default_features] * count, np.float32
            )
            scores, logits = self.head.probabilities(stacked, features), None
        counts = sum(map(len, inputs)), sum(item.truncated for item in inputs)
        return Classification(
            info.fingerprint, info.labels, scores, *counts, logits, info.min_confidence, not info.uses_history
        )


@dataclass
class SharedRouterTask(RouterTask):
    """A router whose embeddings come from a backbone that other tasks use too."""

    pooling: Any
    lora: Any

    def tokenize(self, request: ClassifyRequest) -> list[EncoderRow]:
        return [
            EncoderRow(ids, item.truncated and not index, None, self.pooling, self.lora)
            for item in super().tokenize(request)
            for index, ids in enumerate(item.sequences)
        ]
