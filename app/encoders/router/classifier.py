"""The router's classifier, which gives each text a probability for each label."""

from bisect import bisect_left
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

from app.config import RouterConfig
from app.encoders.batcher import EncoderBatcher
from app.encoders.micro_batches import FloatArray
from app.encoders.models.files import describe_error
from app.encoders.router.examples import MAX_FEATURE
from app.encoders.router.inputs import RouterInput, stack_features
from app.encoders.router.runners import ClassifierModel
from app.encoders.router.served_heads import LogitHead
from app.errors import InvalidRequest, LoadError, ModelFault, RoundhouseError
from app.messages import Classification, ClassifyRequest


class Classifier(EncoderBatcher[RouterConfig, ClassifierModel, ClassifyRequest, RouterInput, Classification]):
    """A router's loaded model, which serves batches of classification requests.

    Each input is padded to a bucket, one of a few fixed lengths.
    """

    is_serial = True  # a CUDA graph takes one call at a time

    def __init__(self, name: str, config: RouterConfig, folder: Path, threads: int) -> None:
        super().__init__(name, config, folder, threads)
        labels = list(self.info.labels)
        for label in config.routes:
            if label not in labels:
                raise LoadError(f"`routes` has '{label}', which is no label. The labels are {labels}.")

    def classify(self, request: ClassifyRequest) -> Classification:
        """Return the classification for one request, or raise its error."""
        [result] = self.encode([request])
        if isinstance(result, RoundhouseError):
            raise result
        return result

    def _load(self, folder: Path, threads: int) -> ClassifierModel:
        from app.encoders.router.runtimes import load_classifier

        return load_classifier(self._name, self._config, folder, threads)

    def _tokenize(self, request: ClassifyRequest) -> list[RouterInput]:
        if not request.texts:
            raise InvalidRequest("There is no text to classify.", "input")
        if len(request.features) not in (0, self.info.features):
            raise InvalidRequest(
                f"Model '{self._name}' takes {self.info.features or 'no'} features, "
                f"and the request has {len(request.features)}.",
                "features",
            )
        if not all(abs(feature) <= MAX_FEATURE for feature in request.features):
            raise InvalidRequest(f"Features must be numbers within ±{MAX_FEATURE}.", "features")
        return self._model.tokenizer.encode(
            request.texts, request.history, request.features, request.truncate
        )

    def _group(self, inputs: list[RouterInput]) -> Iterator[list[int]]:
        """Group the inputs by bucket, because more padding may change what a custom module returns."""
        buckets = list(map(self._bucket, inputs))
        order = sorted(range(len(inputs)), key=buckets.__getitem__)
        for bucket, group in groupby(order, key=buckets.__getitem__):
            indices, size = list(group), self._model.max_batch_size(bucket)
            for start in range(0, len(indices), size):
                yield indices[start : start + size]

    def _bucket(self, item: RouterInput) -> int:
        return self._model.buckets[bisect_left(self._model.buckets, len(item))]

    def _execute(self, inputs: list[RouterInput]) -> FloatArray:
        try:
            return super()._execute(inputs)
        except ModelFault:
            raise
        except Exception as error:
            raise ModelFault(f"Model '{self._name}' failed: {describe_error(error)}") from error

    def _forward(self, inputs: list[RouterInput]) -> FloatArray:
        batch = self._model.tokenizer.collate(inputs, self._bucket(inputs[0]))
        if fallback := self._model.fallback:
            try:
                return self._model.run(batch)
            except Exception as error:
                reason = "the compiled model failed while serving"
                self._model = self._model.running_eagerly(self._name, fallback, reason, error)
        return self._model.run(batch)

    def _postprocess(
        self, request: ClassifyRequest, inputs: list[RouterInput], outputs: FloatArray
    ) -> Classification:
        probabilities = self._model.head.probabilities(outputs, stack_features(inputs))
        counts = sum(map(len, inputs)), sum(item.truncated for item in inputs)
        logits = outputs if isinstance(self._model.head, LogitHead) else None
        return Classification(self.info.fingerprint, self.info.labels, probabilities, *counts, logits)
