"""The files that decide what a model's prompts become, and when its answers end."""

from collections.abc import Mapping
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")
Files = dict[str, Path]  # by their names in a model's folder, though they may lie elsewhere

TOKENIZER_CONFIG, GENERATION_CONFIG = "tokenizer_config.json", "generation_config.json"
VOCABULARY_FILES = (
    *("tokenizer.json", "tekken.json", "vocab.json", "merges.txt", "vocab.txt"),
    *("tokenizer.model", "tiktoken.model", "spiece.model", "sentencepiece.bpe.model"),
)
# A key in the tokenizer config of a converted GGUF file: its chats get a BOS and an EOS as any text does.
CHATS_GET_SPECIAL_TOKENS = "roundhouse_chats_get_special_tokens"
PROCESSOR_CONFIG, IMAGE_PROCESSOR_CONFIG = "processor_config.json", "preprocessor_config.json"
_NAMES = (
    *(*VOCABULARY_FILES, "added_tokens.json", "special_tokens_map.json", TOKENIZER_CONFIG),
    *("chat_template.jinja", "chat_template.json", GENERATION_CONFIG),
    *(PROCESSOR_CONFIG, IMAGE_PROCESSOR_CONFIG),
    *("additional_chat_templates/default.jinja", "additional_chat_templates/tool_use.jinja"),
)


def tokenizer_files(folder: Path) -> Files:
    return {name: folder / name for name in _NAMES if (folder / name).is_file()}


def select_tokenizer_files(own: Mapping[str, T], above: Mapping[str, T]) -> dict[str, T]:
    """Return an adapter's tokenizer files, from among the files in its folder and in the one above.

    A Trainer saves a named adapter in a subfolder, and its tokenizer beside that subfolder.
    """
    has_tokenizer = TOKENIZER_CONFIG in own or "tokenizer.json" in own
    found = own if has_tokenizer else {**above, **own}
    return {name: found[name] for name in _NAMES if name in found}
