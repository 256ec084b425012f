"""The router's classifier, which gives each text a probability for each label."""

import gc
import logging
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby
from pathlib import Path

import torch

from app.config import RouterConfig
from app.devices import dtype_name
from app.encoders.batcher import EncoderBatcher
from app.encoders.executor import ForwardExecutor
from app.encoders.micro_batches import FloatArray
from app.encoders.models.checkpoint import copy_mapped_weights, describe_error, load_errors
from app.encoders.router.compiled_runner import CompiledRunner, capture_shapes
from app.encoders.router.eager_runner import EagerRunner, RouterRunner
from app.encoders.router.examples import MAX_FEATURE
from app.encoders.router.inputs import RouterInput, stack_features
from app.encoders.router.loading import load_router_model
from app.encoders.router.onnx_runner import load_onnx_runner
from app.encoders.router.parity import checks_for_buckets, checks_for_shapes
from app.errors import InvalidRequest, LoadError, ModelFault, RoundhouseError
from app.messages import Classification, ClassifyRequest, ModelInfo
from app.sources import fingerprint

logger = logging.getLogger(__name__)


class Classifier(EncoderBatcher[ClassifyRequest, RouterInput, Classification]):
    """A router's loaded model, which serves batches of classification requests.

    Each input is padded to a bucket, one of a few fixed lengths. The model runs on ONNX Runtime, as CUDA
    graphs or eagerly. If either of the first two fails, it falls back to eager and `info` is replaced.
    """

    _runner: RouterRunner

    def __init__(self, name: str, config: RouterConfig, folder: Path, threads: int) -> None:
        super().__init__(name, config, threads)
        with load_errors(folder):  # on the serving thread, because CUDA's libraries initialise per thread
            self._executor.submit(self._load, config, folder, threads).result()
        gc.collect()  # once ONNX Runtime serves, only reference cycles hold the torch model

    def classify(self, request: ClassifyRequest) -> Classification:
        """Return the classification for one request, or raise its error."""
        [result] = self.encode([request])
        if isinstance(result, RoundhouseError):
            raise result
        return result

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
        return self._tokenizer.encode(request.texts, request.history, request.features, request.truncate)

    def _group(self, inputs: list[RouterInput]) -> Iterator[list[int]]:
        """Group the inputs by bucket, because more padding may change what a custom module returns."""
        buckets = list(map(self._bucket, inputs))
        order = sorted(range(len(inputs)), key=buckets.__getitem__)
        for bucket, group in groupby(order, key=buckets.__getitem__):
            indices, size = list(group), self._max_batch_size(bucket)
            for start in range(0, len(indices), size):
                yield indices[start : start + size]

    def _bucket(self, item: RouterInput) -> int:
        return self._buckets[bisect_left(self._buckets, len(item))]

    def _max_batch_size(self, bucket: int) -> int:
        return max(1, self._token_budget // (bucket * self._tokenizer.spec.num_sequences))

    def _create_executor(self, threads: int) -> ForwardExecutor:
        return ForwardExecutor(threads, serial=True)  # a CUDA graph takes one call at a time

    def _execute(self, inputs: list[RouterInput]) -> FloatArray:
        try:
            return super()._execute(inputs)
        except ModelFault:
            raise
        except Exception as error:
            raise ModelFault(f"Model '{self._name}' failed: {describe_error(error)}") from error

    def _forward(self, inputs: list[RouterInput]) -> FloatArray:
        batch = self._tokenizer.collate(inputs, self._bucket(inputs[0]))
        if isinstance(self._runner, CompiledRunner):
            try:
                return self._runner(batch)
            except Exception as error:
                self._fall_back(self._runner.eager, "the compiled model failed while serving", error)
        return self._runner(batch)

    def _postprocess(
        self, request: ClassifyRequest, inputs: list[RouterInput], outputs: FloatArray
    ) -> Classification:
        probabilities = self._head.probabilities(outputs, stack_features(inputs))
        return Classification(self.info.fingerprint, self._head.labels, probabilities)

    def _load(self, config: RouterConfig, folder: Path, threads: int) -> None:
        runtime = _pick_runtime(config, self._device, self._dtype)
        model = load_router_model(config, folder, self._device, self._dtype)
        _check_routes(config, model.head.labels)
        self._head = model.head
        self._tokenizer = model.tokenizer
        self._buckets = sorted({min(bucket, model.tokenizer.max_length) for bucket in config.buckets})

        unbatched, batched = checks_for_buckets(model.eager.run, model.tokenizer, self._buckets, self._dtype)
        if config.factory and (logits := unbatched[0].expected.size) != len(config.labels):
            raise LoadError(f"The module gives {logits} logits, and `labels` names {len(config.labels)}.")
        self.info = ModelInfo(
            fingerprint=fingerprint([], model.eager.fingerprint, model.head_key, self._buckets[-1]),
            device=self._device.type,
            dtype=dtype_name(self._dtype),
            runtime=runtime,
            max_length=self._buckets[-1],
            labels=model.head.labels,
            uses_history=model.tokenizer.spec.uses_history,
            features=len(model.tokenizer.spec.default_features),
            min_confidence=model.min_confidence,
            warnings=model.warnings,
        )

        self._runner = model.eager.run
        if runtime == "onnx":
            try:
                checks = unbatched if config.factory else [batched, *unbatched]
                self._runner = load_onnx_runner(model.eager, threads, checks)
            except Exception as error:
                self._fall_back(model.eager, "the ONNX model failed", error)
        if self.info.runtime != "onnx":
            copy_mapped_weights(model.eager)
        if config.factory and not batched.passes(self._runner):
            self._token_budget = 0  # so that the module gets one input at a time
        if runtime == "compiled":  # last, because the shapes to capture depend on the token budget
            self._compile(model.eager)

    def _compile(self, eager: EagerRunner) -> None:
        shapes = capture_shapes({bucket: self._max_batch_size(bucket) for bucket in self._buckets})
        checks = checks_for_shapes(eager.run, self._tokenizer, shapes, self._dtype)
        try:
            self._runner = CompiledRunner(eager, checks)
        except Exception as error:
            self._fall_back(eager, "the compiled model failed", error)

    def _fall_back(self, eager: EagerRunner, reason: str, error: Exception) -> None:
        logger.error("Model '%s' runs eagerly, because %s.", self._name, reason, exc_info=error)
        self._runner = eager.run
        warning = f"Running eagerly, because {reason}: {describe_error(error)}"
        self.info = replace(self.info, runtime="eager", warnings=(*self.info.warnings, warning))


def _pick_runtime(config: RouterConfig, device: torch.device, dtype: torch.dtype) -> str:
    if config.runtime == "compiled" and device.type != "cuda":
        raise LoadError(f"`runtime: compiled` needs `device: cuda`, not {device.type}.")
    supports_onnx = device.type == "cpu" and dtype == torch.float32
    if config.runtime == "onnx" and not supports_onnx:
        raise LoadError(
            f"`runtime: onnx` needs `device: cpu` and float32, not {device.type} and {dtype_name(dtype)}."
        )
    if config.quantization and config.runtime not in ("auto", "eager"):
        raise LoadError(
            f"`quantization: int8` runs on our own kernels, so not with `runtime: {config.runtime}`."
        )
    if config.quantization:
        return "eager"
    if config.runtime != "auto":
        return config.runtime
    return "compiled" if device.type == "cuda" else "onnx" if supports_onnx else "eager"


def _check_routes(config: RouterConfig, labels: tuple[str, ...]) -> None:
    for label in config.routes:
        if label not in labels:
            raise LoadError(f"`routes` has '{label}', which is no label. The labels are {list(labels)}.")
