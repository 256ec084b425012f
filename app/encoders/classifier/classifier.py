"""The router's classifier: turns in, a probability for each label out."""

import gc
import logging
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import groupby
from pathlib import Path

import numpy as np
import torch

from app.config import RouterConfig
from app.devices import dtype_name, pick_device, pick_dtype
from app.encoders.classifier.compiled_network import CompiledNetwork, graph_shapes
from app.encoders.classifier.model import load_router_model
from app.encoders.classifier.network import EagerNetwork, Network
from app.encoders.classifier.onnx_network import compile_network
from app.encoders.classifier.probes import make_probes, probes_of_shapes
from app.encoders.examples import LARGEST_FEATURE
from app.encoders.models.checkpoints import describe, loading
from app.encoders.outcomes import answer_each
from app.encoders.passes import Vectors, check_caller, token_budget, within_memory
from app.encoders.router.turns import Turn, stack_features
from app.encoders.threads import Lanes, limit_threads
from app.errors import InvalidRequest, LoadError, ModelFault, RoundhouseError
from app.messages import Classification, ClassifyRequest, ModelInfo
from app.sources import fingerprint

logger = logging.getLogger(__name__)


class Classifier:
    info: ModelInfo  # replaced if the runtime falls back while it serves
    _network: Network

    def __init__(self, name: str, config: RouterConfig, folder: Path, threads: int) -> None:
        limit_threads(threads)
        self._name = name
        self._lane = Lanes(threads)  # with no `caller`, as a CUDA graph takes one call at a time
        with loading(folder):  # on the thread that serves, as CUDA's libraries set themselves up for each
            self._lane.submit(self._load, config, folder, threads).result()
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
            check_caller()
            vectors = self._take_turn([turns[index] for index in members], bucket)
            outputs.update(zip(members, vectors, strict=True))
        return (outputs[index] for index in range(len(turns)))

    def _take_turn(self, turns: list[Turn], bucket: int) -> Vectors:
        try:
            return self._lane.submit(within_memory, partial(self._forward, bucket), turns).result()
        except ModelFault:
            raise
        except Exception as error:
            raise ModelFault(f"Model '{self._name}' failed: {describe(error)}") from error

    def _forward(self, bucket: int, turns: list[Turn]) -> Vectors:
        batch = self._tokenizer.batch(turns, bucket)
        if isinstance(self._network, CompiledNetwork):
            try:
                return self._network(batch)
            except Exception as error:
                self._fall_back(self._network.eager, "the compiled model failed while serving", error)
        return self._network(batch)

    def _fall_back(self, eager: EagerNetwork, why: str, error: Exception) -> None:
        logger.error("Model '%s' runs eagerly, because %s.", self._name, why, exc_info=error)
        self._network = eager.run
        warning = f"Running eagerly, because {why}: {describe(error)}"
        self.info = replace(self.info, runtime="eager", warnings=(*self.info.warnings, warning))

    def _most_turns(self, bucket: int) -> int:
        return max(1, self._budget // (bucket * self._tokenizer.context.rows))

    def _passes(self, turns: list[Turn]) -> Iterator[tuple[int, list[int]]]:
        """A turn is never padded beyond its own bucket, as a user's module may be swayed by padding."""
        buckets = [self._buckets[bisect_left(self._buckets, turn.length)] for turn in turns]
        order = sorted(range(len(turns)), key=buckets.__getitem__)
        for bucket, group in groupby(order, key=buckets.__getitem__):
            members, size = list(group), self._most_turns(bucket)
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

    def _load(self, config: RouterConfig, folder: Path, threads: int) -> None:
        device = pick_device(config)
        dtype = pick_dtype(config, device)
        runtime = _pick_runtime(config, device, dtype)
        model = load_router_model(config, folder, device, dtype)
        _check_routes(config, model.head.labels)
        self._head = model.head
        self._tokenizer = model.tokenizer
        self._buckets = sorted({min(bucket, model.tokenizer.max_length) for bucket in config.buckets})

        alone, together = make_probes(model.network.run, model.tokenizer, self._buckets, dtype)
        if config.factory and (logits := alone[0].expected.size) != len(config.labels):
            raise LoadError(f"The module gives {logits} logits, and `labels` names {len(config.labels)}.")
        self.info = ModelInfo(
            fingerprint=fingerprint([], model.network.weights, model.head_identity, self._buckets[-1]),
            device=device.type,
            dtype=dtype_name(dtype),
            runtime=runtime,
            max_length=self._buckets[-1],
            labels=model.head.labels,
            uses_history=model.tokenizer.context.history,
            features=len(model.tokenizer.context.default_features),
            min_confidence=model.min_confidence,
        )

        self._network = model.network.run
        if runtime == "onnx":
            try:
                probes = alone if config.factory else [together, *alone]
                self._network = compile_network(model.network, threads, probes)
            except Exception as error:
                self._fall_back(model.network, "the ONNX model failed", error)
        if self.info.runtime != "onnx":
            model.network.detach_from_files()
        shares_passes = not config.factory or together.passes(self._network)
        self._budget = token_budget(device) if shares_passes else 0
        if runtime == "compiled":  # last, as its shapes are those of the passes
            self._compile(model.network, dtype)

    def _compile(self, eager: EagerNetwork, dtype: torch.dtype) -> None:
        shapes = graph_shapes({bucket: self._most_turns(bucket) for bucket in self._buckets})
        probes = probes_of_shapes(eager.run, self._tokenizer, shapes, dtype)
        try:
            self._network = CompiledNetwork(eager, probes)
        except Exception as error:
            self._fall_back(eager, "the compiled model failed", error)


def _pick_runtime(config: RouterConfig, device: torch.device, dtype: torch.dtype) -> str:
    if config.runtime == "compiled" and device.type != "cuda":
        raise LoadError(f"`runtime: compiled` needs `device: cuda`, not {device.type}.")
    onnx_can = device.type == "cpu" and dtype == torch.float32
    if config.runtime == "onnx" and not onnx_can:
        raise LoadError(
            f"`runtime: onnx` needs `device: cpu` and float32, not {device.type} and {dtype_name(dtype)}."
        )
    if config.runtime != "auto":
        return config.runtime
    return "compiled" if device.type == "cuda" else "onnx" if onnx_can else "eager"


def _check_routes(config: RouterConfig, labels: tuple[str, ...]) -> None:
    for label in config.routes:
        if label not in labels:
            raise LoadError(f"`routes` has '{label}', which is no label. The labels are {list(labels)}.")
