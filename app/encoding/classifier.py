"""The router's classifier: texts in, a probability for each label out."""

import gc
from bisect import bisect_left
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

from app.config import RouterConfig
from app.devices import dtype_name, pick_device, pick_dtype
from app.encoding.checkpoints import describe, loading, model_files
from app.encoding.encoder import Encoder
from app.encoding.examples import Example, read_examples
from app.encoding.heads import Head, checkpoint_head, fit_head
from app.encoding.logit_encoder import LogitEncoder
from app.encoding.onnx_network import OnnxNetwork, Probe, compile_encoder
from app.encoding.passes import Network, Rows, Vectors, in_passes, pad, token_budget
from app.encoding.sentence_encoder import SentenceEncoder
from app.encoding.threads import forward_thread, limit_threads
from app.encoding.tokens import InputTokenizer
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
        outcomes: dict[int, Classification | RoundhouseError] = {}
        admitted: dict[int, Rows] = {}
        for index, request in enumerate(requests):
            try:
                admitted[index] = self._admit(request)
            except RoundhouseError as error:
                outcomes[index] = error

        if rows := [row for own in admitted.values() for row in own]:
            vectors = in_passes(self._take_turn, rows, self._budget, width=self._bucket)
            for index, inputs in admitted.items():
                own, vectors = np.split(vectors, [len(inputs)])
                outcomes[index] = self._answer(own)
        return [outcomes[index] for index in range(len(requests))]

    def _admit(self, request: ClassifyRequest) -> Rows:
        request.target.check_name(self._name)
        request.target.check(self.info.fingerprint)
        if not request.texts:
            raise InvalidRequest("There is no text to classify.", "input")
        return [tokens.ids for tokens in self._tokenizer.encode(request.texts, request.truncate)]

    def _answer(self, vectors: Vectors) -> Classification | ModelFault:
        finite = np.isfinite(vectors).all(axis=1)
        if not finite.all():
            return ModelFault(
                f"Model '{self._name}' gave NaN or infinity for input {finite.argmin()} in {self.info.dtype}."
            )
        return Classification(self.info.fingerprint, self._head.labels, self._head.probabilities(vectors))

    def _bucket(self, length: int) -> int:
        return self._buckets[bisect_left(self._buckets, length)]

    def _take_turn(self, rows: Rows) -> Vectors:
        ids, mask = pad(rows, self._bucket(max(map(len, rows))), self._pad_id)
        return self._thread.submit(self._network, ids, mask).result()

    def _load(self, config: RouterConfig, folder: Path, threads: int) -> ModelInfo:
        device = pick_device(config)
        dtype = pick_dtype(config, device)
        use_onnx = _wants_onnx(config, device, dtype)
        examples = sorted(read_examples(config.examples)) if config.examples else []
        source = SentenceEncoder if examples else LogitEncoder
        encoder = source.load(folder, device, dtype, config.trust_remote_code)
        weights = fingerprint(model_files(folder), dtype_name(dtype))

        self._buckets = sorted({min(bucket, encoder.max_length) for bucket in config.buckets})
        self._budget = token_budget(device)
        self._pad_id = encoder.pad_id
        self._tokenizer = InputTokenizer(encoder.tokenizer, self._buckets[-1], encoder.prompt, keep_end=True)
        self._head = self._fit(encoder, examples) if examples else checkpoint_head(encoder.transformer.config)
        _check_routes(config, self._head.labels)

        probes = list(self._warm_up(encoder))
        self._network: Network = encoder.run
        warnings = []
        if use_onnx:
            try:
                self._network = compile_encoder(encoder, weights, threads, probes)
            except Exception as error:
                warnings.append(f"Running eagerly, because the ONNX model failed: {describe(error)}")
        compiled = isinstance(self._network, OnnxNetwork)
        if not compiled:
            encoder.detach_from_files()

        return ModelInfo(
            fingerprint=fingerprint([], weights, examples, self._buckets[-1]),
            device=device.type,
            dtype=dtype_name(dtype),
            runtime="onnx" if compiled else "eager",
            max_length=self._buckets[-1],
            labels=self._head.labels,
            warnings=tuple(warnings),
        )

    def _fit(self, encoder: Encoder, examples: list[Example]) -> Head:
        encoded = self._tokenizer.encode([example.text for example in examples], truncate=True)
        vectors = in_passes(encoder.run_padded, [tokens.ids for tokens in encoded], self._budget)
        return fit_head(vectors, [example.label for example in examples])

    def _warm_up(self, encoder: Encoder) -> Iterator[Probe]:
        """Run the eager model in every bucket, on padded rows and full ones, together and alone."""
        sample = "Trains leave from platform 4 at 7:45, but not on Sundays. " * self._buckets[-1]
        [(text, _)] = self._tokenizer.encode([sample], truncate=True)
        smallest = self._buckets[0]
        batches = [(smallest, [1, smallest]), (smallest, [smallest])]
        batches += [(bucket, [bucket - 1]) for bucket in self._buckets[1:]]
        for bucket, lengths in batches:
            ids, mask = pad([text[-length:] for length in lengths], bucket, self._pad_id)
            yield Probe(ids, mask, encoder.run(ids, mask))


def _wants_onnx(config: RouterConfig, device: torch.device, dtype: torch.dtype) -> bool:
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
