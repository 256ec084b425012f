"""An embedder's model when it is a sentence-transformers or transformers checkpoint."""

from pathlib import Path

import torch

from app.config import EmbedderConfig
from app.devices import dtype_name
from app.encoders.models.checkpoints import model_files
from app.encoders.models.packed import run_packed, switch_to_packed
from app.encoders.models.prompts import Readout
from app.encoders.models.sentence_encoder import SentenceEncoder
from app.encoders.passes import Rows, Vectors
from app.sources import fingerprint


class LibraryEmbedding:
    def __init__(
        self, config: EmbedderConfig, folder: Path, device: torch.device, dtype: torch.dtype
    ) -> None:
        self._encoder = encoder = SentenceEncoder.load(folder, device, dtype, config.trust_remote_code)
        encoder.detach_from_files()
        self.tokenizer = encoder.input_tokenizer
        self.prompts = encoder.prompts
        self.max_length = encoder.length_limit(config.max_length)
        self.runtime = "packed" if switch_to_packed(encoder) else "padded"
        self.warnings = encoder.warnings
        self.fingerprint = fingerprint(model_files(folder), dtype_name(dtype), self.max_length)

    def run(self, rows: Rows, readout: Readout) -> Vectors:
        if self.runtime == "packed":
            return run_packed(self._encoder, rows, readout)
        return self._encoder.run_padded(rows, readout=readout)
