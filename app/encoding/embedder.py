"""The embedder: many requests in, few forward passes, an answer or an error for each."""

from functools import partial
from pathlib import Path

import numpy as np

from app.config import EmbedderConfig
from app.devices import dtype_name, pick_device, pick_dtype
from app.encoding.checkpoints import loading, model_files, position_limit
from app.encoding.packed import run_packed, switch_to_packed
from app.encoding.passes import Rows, Vectors, in_passes, token_budget
from app.encoding.sentence_encoder import SentenceEncoder, unit
from app.encoding.threads import Lanes, limit_threads
from app.encoding.tokens import InputTokenizer, Tokens
from app.errors import InvalidRequest, LoadError, ModelFault, RoundhouseError
from app.messages import Embeddings, EmbedRequest, ModelInfo
from app.sources import fingerprint


class Embedder:
    def __init__(self, name: str, config: EmbedderConfig, folder: Path, threads: int) -> None:
        limit_threads(threads)
        device = pick_device(config)
        dtype = pick_dtype(config, device)
        self._name = name
        self._config = config
        self._budget = token_budget(device)
        self._lanes = Lanes(threads if device.type == "cpu" else 1)

        with loading(folder):
            encoder = SentenceEncoder.load(folder, device, dtype, config.trust_remote_code)
            encoder.detach_from_files()
            max_length = _max_length(config, encoder)
            self._tokenizer = InputTokenizer(encoder.tokenizer, max_length, encoder.prompt)
            packed = switch_to_packed(encoder)
            self._forward = partial(run_packed, encoder) if packed else encoder.run_padded
            self.info = ModelInfo(
                fingerprint=fingerprint(model_files(folder), dtype_name(dtype), max_length),
                device=device.type,
                dtype=dtype_name(dtype),
                runtime="packed" if packed else "padded",
                max_length=max_length,
                dim=self._take_turn(encoder.probes()).shape[1],
            )

    def embed(self, requests: list[EmbedRequest]) -> list[Embeddings | RoundhouseError]:
        """An outcome for each request. Calls from several threads take turns, pass by pass."""
        outcomes: dict[int, Embeddings | RoundhouseError] = {}
        admitted: dict[int, list[Tokens]] = {}
        for index, request in enumerate(requests):
            try:
                admitted[index] = self._admit(request)
            except RoundhouseError as error:
                outcomes[index] = error

        if rows := [tokens.ids for inputs in admitted.values() for tokens in inputs]:
            with self._lanes.caller():
                vectors = in_passes(self._take_turn, rows, self._budget)
            for index, inputs in admitted.items():
                own, vectors = np.split(vectors, [len(inputs)])
                outcomes[index] = self._answer(requests[index], inputs, own)
        return [outcomes[index] for index in range(len(requests))]

    def _admit(self, request: EmbedRequest) -> list[Tokens]:
        request.target.check_name(self._name)
        request.target.check(self.info.fingerprint)
        if not 1 <= len(request.inputs) <= self._config.max_inputs:
            raise InvalidRequest(
                f"A request takes 1 to {self._config.max_inputs} inputs, not {len(request.inputs)}.", "input"
            )
        truncate = self._config.truncate if request.truncate is None else request.truncate
        return self._tokenizer.encode(request.inputs, truncate)

    def _take_turn(self, rows: Rows) -> Vectors:
        return self._lanes.submit(self._forward, rows).result()

    def _answer(
        self, request: EmbedRequest, inputs: list[Tokens], vectors: Vectors
    ) -> Embeddings | ModelFault:
        finite = np.isfinite(vectors).all(axis=1)
        if not finite.all():
            return ModelFault(
                f"Model '{self._name}' gave NaN or infinity for input {finite.argmin()} in {self.info.dtype}."
            )
        return Embeddings(
            fingerprint=self.info.fingerprint,
            vectors=unit(vectors) if request.normalize else vectors,
            tokens=sum(len(tokens.ids) for tokens in inputs),
            truncated=sum(tokens.truncated for tokens in inputs),
        )


def _max_length(config: EmbedderConfig, encoder: SentenceEncoder) -> int:
    """A model often has positions beyond the length it was trained for, and the config may use them."""
    max_length = config.max_length or encoder.max_length
    limit = position_limit(encoder.transformer)
    if limit is not None and max_length > limit:
        raise LoadError(f"`max_length: {max_length}` is more than the model's {limit} positions.")
    return max_length
