"""Reading a PEFT LoRA adapter. Whatever we would not compute as PEFT does is refused."""

from dataclasses import dataclass
from pathlib import Path

from app.errors import LoadError
from app.kernels.interface import Lora
from app.lora.config import AdapterConfig
from app.lora.layers import LayerReader
from app.lora.tensors import SavedTensors
from app.lora.vocabulary import read_vocabulary
from app.models.footprint import bytes_held
from app.models.interface import Decoder
from app.sources.adapter_files import CONFIG, weights_file


@dataclass(frozen=True)
class Adapter:
    lora: Lora  # for `Span.lora`
    trained_on: str | None  # the name of its base model, as its author had it
    vocab_size: int
    nbytes: int  # of memory, beyond what it shares with the base


def load_adapter(folder: Path, decoder: Decoder) -> Adapter:
    """Safe while another thread runs the decoder. What it returns does not depend on the files."""
    try:
        return _load(folder, decoder)
    except LoadError:
        raise
    except Exception as error:  # any value may stand in any field, and fail in its own way
        raise LoadError(f"Cannot load the adapter in {folder}: {error!r}") from error


def _load(folder: Path, decoder: Decoder) -> Adapter:
    config = AdapterConfig(folder / CONFIG, decoder.modules)
    tensors = SavedTensors(weights_file(folder))
    embedding, head = read_vocabulary(config, tensors, decoder)
    delta = LayerReader(config, tensors, decoder).read(embedding, head)
    tensors.refuse_leftovers(decoder.modules.elsewhere)
    return Adapter(delta, config.trained_on, head.size, bytes_held(delta))
