"""Builds a model's tokenizer from the metadata of a GGUF file.

transformers builds it, but in a byte-level vocabulary it rewrites control tokens that are not ASCII, such as
DeepSeek's, and adds tokens of its own past the end. So the added tokens are rebuilt from the file.
"""

import json
from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Tokenizer
from transformers import TokenizersBackend

from app.sources.gguf_config import GgufHeader

_SPECIAL_TOKENS = ("bos_token", "eos_token", "unk_token", "pad_token")


def model_tokenizer(header: GgufHeader) -> TokenizersBackend:
    file = header.file
    built: TokenizersBackend = TokenizersBackend.from_pretrained(
        file.parent, gguf_file=file.name, local_files_only=True
    )
    if header.tokenizer("model") != "gpt2":
        return built
    return TokenizersBackend(
        tokenizer_object=_rebuild_added_tokens(json.loads(built.backend_tokenizer.to_str()), header),
        chat_template=built.chat_template,
        add_bos_token=built.add_bos_token,
        add_eos_token=built.add_eos_token,
        **{name: getattr(built, name) for name in _SPECIAL_TOKENS},
    )


def _rebuild_added_tokens(spec: dict[str, Any], header: GgufHeader) -> Tokenizer:
    id_to_token = {index: token for token, index in spec["model"]["vocab"].items()}
    merged = {token for left, right in spec["model"]["merges"] for token in (left, right, left + right)}
    added = []
    token_types = header.tokenizer("token_type") or []
    for index, (token, kind) in enumerate(zip(header.tokenizer("tokens"), token_types, strict=False)):
        is_mislabelled = id_to_token.get(index) != token and id_to_token.get(index) in merged
        if kind in (TokenType.CONTROL, TokenType.USER_DEFINED) and not is_mislabelled:
            id_to_token[index] = token
            added.append(AddedToken(token, normalized=False, special=kind == TokenType.CONTROL))
    spec["model"]["vocab"] = {token: index for index, token in id_to_token.items()}
    tokenizer = Tokenizer.from_str(json.dumps(spec | {"added_tokens": []}))
    tokenizer.add_tokens(added)
    return tokenizer
