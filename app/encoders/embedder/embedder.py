"""The embedder: texts or token ids in, a vector for each out."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from app.config import EmbedderConfig
from app.devices import dtype_name
from app.encoders.batcher import Batcher, Input
from app.encoders.embedder.custom import CustomEmbedding
from app.encoders.embedder.library import LibraryEmbedding
from app.encoders.models.checkpoints import loading
from app.encoders.models.prompts import Prompt, Readout
from app.encoders.models.sentence_encoder import unit
from app.encoders.passes import Vectors
from app.errors import InvalidRequest, RoundhouseError
from app.messages import Embeddings, EmbedRequest, ModelInfo


@dataclass(frozen=True)
class Text(Input):
    readout: Readout


class Embedder(Batcher[EmbedRequest, Text, Embeddings]):
    item = "input"

    def __init__(self, name: str, config: EmbedderConfig, folder: Path, threads: int) -> None:
        super().__init__(name, config, threads)
        with loading(folder):
            kind = CustomEmbedding if config.factory else LibraryEmbedding
            self._model = model = kind(config, folder, self._device, self._dtype)
            self._tokenizers = {
                prompt: model.tokenizer.variant(
                    min(prompt.max_length or model.max_length, model.max_length), prompt.text
                )
                for prompt in model.prompts.values()
            }
            self.info = ModelInfo(
                fingerprint=model.fingerprint,
                device=self._device.type,
                dtype=dtype_name(self._dtype),
                runtime=model.runtime,
                max_length=model.max_length,
                warnings=model.warnings,
                dim=self._take_turn(self._texts(["Hi"], model.prompts[None], truncate=True)).shape[1],
            )

    def embed(self, requests: list[EmbedRequest]) -> list[Embeddings | RoundhouseError]:
        """An outcome for each request. Calls from several threads take turns, pass by pass."""
        return self._serve(requests)

    def _prepare(self, request: EmbedRequest, truncate: bool) -> list[Text]:
        self._check_count(len(request.inputs), "input")
        if request.dimensions is not None and not 1 <= request.dimensions <= (self.info.dim or 0):
            raise InvalidRequest(
                f"Model '{self._name}' gives 1 to {self.info.dim} dimensions, not {request.dimensions}.",
                "dimensions",
            )
        return self._texts(request.inputs, self._prompt(request), truncate)

    def _prompt(self, request: EmbedRequest) -> Prompt:
        name, prompts = request.prompt_name, self._model.prompts
        if name not in prompts:
            names = sorted(filter(None, prompts))
            raise InvalidRequest(
                f"Model '{self._name}' has the prompts {names}, not '{name}'.", "prompt_name"
            )
        if name and prompts[name].text and not isinstance(request.inputs[0], str):
            raise InvalidRequest("Token ids are taken as they are, so no prompt can be added.", "prompt_name")
        return prompts[name]

    def _texts(self, inputs: list[str] | list[list[int]], prompt: Prompt, truncate: bool) -> list[Text]:
        encoded = self._tokenizers[prompt].encode(inputs, truncate)
        return [Text(tokens.ids, tokens.truncated, prompt.readout) for tokens in encoded]

    def _forward(self, inputs: list[Text]) -> Vectors:
        vectors: dict[int, Vectors] = {}
        for readout in {text.readout for text in inputs}:  # for most models there is only one
            rows = {index: text.ids for index, text in enumerate(inputs) if text.readout == readout}
            vectors.update(zip(rows, self._model.run(list(rows.values()), readout), strict=True))
        return np.stack([vectors[index] for index in range(len(inputs))])

    def _answer(self, request: EmbedRequest, vectors: Vectors, tokens: int, truncated: int) -> Embeddings:
        kept = (
            unit(vectors[:, : request.dimensions]) if request.normalize else vectors[:, : request.dimensions]
        )
        return Embeddings(self.info.fingerprint, np.ascontiguousarray(kept), tokens, truncated)
