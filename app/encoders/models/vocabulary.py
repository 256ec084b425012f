"""Loads a checkpoint's tokenizer, and fits it and its length limit to the model."""

import json
from pathlib import Path

from tokenizers import Tokenizer
from transformers import AutoTokenizer, PreTrainedConfig, PreTrainedTokenizerBase, TokenizersBackend

from app.errors import LoadError


def load_tokenizer(
    folder: Path, trust_remote_code: bool, config: PreTrainedConfig | None = None
) -> PreTrainedTokenizerBase:
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code, config=config)
    _check_has_files(tokenizer)
    return tokenizer


def fit_vocabulary(tokenizer: PreTrainedTokenizerBase, vocab_size: int) -> PreTrainedTokenizerBase:
    """Return a tokenizer whose every token has an embedding, or raise if there can be none."""
    _check_has_files(tokenizer)
    source = tokenizer.name_or_path
    if len(tokenizer) > vocab_size:
        tokenizer = _without_added_tokens_from(tokenizer, vocab_size)
    if len(tokenizer) > vocab_size:
        raise LoadError(
            f"The tokenizer in {source} has {len(tokenizer)} tokens, and the model only {vocab_size}."
        )
    return tokenizer


def resolve_max_length(configured: int | None, own: int, positions: int | None) -> int:
    """Return the configured length, or else the model's own.

    A model often has positions beyond the length that it was trained for, and the config may use them.
    """
    if configured and positions is not None and configured > positions:
        raise LoadError(f"`max_length: {configured}` is more than the model's {positions} positions.")
    return configured or min(own, positions or own)


def _check_has_files(tokenizer: PreTrainedTokenizerBase) -> None:
    """Raise if the tokenizer has only special tokens, as transformers builds it when it finds no files."""
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise LoadError(f"The checkpoint in {tokenizer.name_or_path} has no tokenizer files.")


def _without_added_tokens_from(tokenizer: PreTrainedTokenizerBase, first_id: int) -> PreTrainedTokenizerBase:
    """Drop the added tokens that have no embedding, such as Gemma 3's image token. They become plain text."""
    spec = json.loads(tokenizer.backend_tokenizer.to_str())
    spec["added_tokens"] = [token for token in spec["added_tokens"] if token["id"] < first_id]
    return TokenizersBackend(
        tokenizer_object=Tokenizer.from_str(json.dumps(spec)),
        pad_token=tokenizer.pad_token if (tokenizer.pad_token_id or 0) < first_id else None,
        model_max_length=tokenizer.model_max_length,
    )
