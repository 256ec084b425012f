"""The router's classifier: turns in, a probability for each label out."""

import gc
from bisect import bisect_left
from collections.abc import Iterator
from concurrent.futures import CancelledError
from itertools import groupby
from pathlib import Path

import numpy as np
import torch

from app.config import RouterConfig
from app.devices import dtype_name, pick_device, pick_dtype
from app.encoding.checkpoints import describe, loading
from app.encoding.examples import LARGEST_FEATURE
from app.encoding.onnx_network import OnnxNetwork, compile_network
from app.encoding.outcomes import answer_each
from app.encoding.passes import Vectors, caller_left, token_budget
from app.encoding.router_model import load_router_model
from app.encoding.router_network import Network
from app.encoding.router_probes import make_probes
from app.encoding.threads import forward_thread, limit_threads
from app.encoding.turns import Batch, Turn, stack_features
from app.errors import InvalidRequest, LoadError, ModelFault, RoundhouseError
from app.messages import Classification, ClassifyRequest, ModelInfo
from app.sources import fingerprint


class Classifier:
    def __init__(self, name: str, config: RouterConfig, folder: Path, threads: int) -> None:
        limit_threads(threads)
        self._name = name
        self._thread = forward_thread(name)
        with loading(folder):
            self.info = self._load(config, folder, threads)
        gc.collect()  # once ONNX Runtime serves, only reference cycles hold the torch model

    def classify(self, request: ClassifyRequest) -> Classification:
        [outcome] = self.classify_many([request])
        if isinstance(outcome, RoundhouseError):
            raise outcome
        return outcome

    def classify_many(self, requests: list[ClassifyRequest]) -> list[Classification | RoundhouseError]:
        """An outcome for each request. Calls from several threads take turns, pass by pass."""
        return answer_each(requests, self._admit, self._run, lambda _, turns, out: self._answer(turns, out))

    def _admit(self, request: ClassifyRequest) -> list[Turn]:
        request.target.check_name(self._name)
        request.target.check(self.info.fingerprint)
        if not request.texts:
            raise InvalidRequest("There is no text to classify.", "input")
        if len(request.features) not in (0, self.info.features):
            raise InvalidRequest(
                f"Model '{self._name}' takes {self.info.features or 'no'} features, "
                f"and the request has {len(request.features)}.",
                "features",
            )
        if not all(abs(feature) <= LARGEST_FEATURE for feature in request.features):
            raise InvalidRequest(f"Features must be numbers within ±{LARGEST_FEATURE}.", "features")
        return self._tokenizer.encode(request.texts, request.history, request.features, request.truncate)

    def _run(self, turns: list[Turn]) -> Iterator[Vectors]:
        """Each turn's outputs, in order."""
        outputs: dict[int, Vectors] = {}
        for bucket, members in self._passes(turns):
            if (left := caller_left.get()) and left.is_set():
                raise CancelledError
            batch = self._tokenizer.batch([turns[index] for index in members], bucket)
            outputs.update(zip(members, self._take_turn(batch), strict=True))
        return (outputs[index] for index in range(len(turns)))

    def _take_turn(self, batch: Batch) -> Vectors:
        try:
            return self._thread.submit(self._network, batch).result()
        except Exception as error:
            raise ModelFault(f"Model '{self._name}' failed: {describe(error)}") from error

    def _passes(self, turns: list[Turn]) -> Iterator[tuple[int, list[int]]]:
        """A turn is never padded beyond its own bucket, as a user's module may be swayed by padding."""
        buckets = [self._buckets[bisect_left(self._buckets, turn.length)] for turn in turns]
        order = sorted(range(len(turns)), key=buckets.__getitem__)
        for bucket, group in groupby(order, key=buckets.__getitem__):
            members, size = list(group), max(1, self._budget // (bucket * self._tokenizer.context.rows))
            for start in range(0, len(members), size):
                yield bucket, members[start : start + size]

    def _answer(self, turns: list[Turn], outputs: Vectors) -> Classification | ModelFault:
        finite = np.isfinite(outputs).all(axis=1)
        if not finite.all():
            return ModelFault(
                f"Model '{self._name}' gave NaN or infinity for input {finite.argmin()} in {self.info.dtype}."
            )
        probabilities = self._head.probabilities(outputs, stack_features(turns))
        return Classification(self.info.fingerprint, self._head.labels, probabilities)

    def _load(self, config: RouterConfig, folder: Path, threads: int) -> ModelInfo:
        device = pick_device(config)
        dtype = pick_dtype(config, device)
        use_onnx = _wants_onnx(config, device, dtype)
        model = load_router_model(config, folder, device, dtype)
        _check_routes(config, model.head.labels)
        self._head = model.head
        self._tokenizer = model.tokenizer
        self._buckets = sorted({min(bucket, model.tokenizer.max_length) for bucket in config.buckets})

        alone, together = make_probes(model.network.run, model.tokenizer, self._buckets)
        if config.factory and (logits := alone[0].expected.size) != len(config.labels):
            raise LoadError(f"The module gives {logits} logits, and `labels` names {len(config.labels)}.")
        self._network: Network = model.network.run
        warnings = []
        if use_onnx:
            try:
                probes = alone if config.factory else [together, *alone]
                self._network = compile_network(model.network, threads, probes)
            except Exception as error:
                warnings.append(f"Running eagerly, because the ONNX model failed: {describe(error)}")
        compiled = isinstance(self._network, OnnxNetwork)
        if not compiled:
            model.network.detach_from_files()
        shares_passes = not config.factory or together.passes(self._network)
        self._budget = token_budget(device) if shares_passes else 0

        return ModelInfo(
            fingerprint=fingerprint([], model.network.weights, model.head_identity, self._buckets[-1]),
            device=device.type,
            dtype=dtype_name(dtype),
            runtime="onnx" if compiled else "eager",
            max_length=self._buckets[-1],
            labels=model.head.labels,
            uses_history=model.tokenizer.context.history,
            features=len(model.tokenizer.context.default_features),
            min_confidence=model.min_confidence,
            warnings=tuple(warnings),
        )


def _wants_onnx(config: RouterConfig, device: torch.device, dtype: torch.dtype) -> bool:
    if config.runtime == "compiled" and device.type != "cuda":
        raise LoadError(f"`runtime: compiled` needs `device: cuda`, not {device.type}.")
    if config.runtime == "compiled":
        raise LoadError("This version has no `runtime: compiled`. On CUDA, use `runtime: eager`.")
    possible = device.type == "cpu" and dtype == torch.float32
    if config.runtime == "onnx" and not possible:
        raise LoadError(
            f"`runtime: onnx` needs `device: cpu` and float32, not {device.type} and {dtype_name(dtype)}."
        )
    return possible and config.runtime != "eager"


def _check_routes(config: RouterConfig, labels: tuple[str, ...]) -> None:
    for label in config.routes:
        if label not in labels:
            raise LoadError(f"`routes` has '{label}', which is no label. The labels are {list(labels)}.")
