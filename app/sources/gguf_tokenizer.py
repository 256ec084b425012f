"""A model's tokenizer, from the metadata of a GGUF file.

transformers builds it, but in a byte-level vocabulary it respells control tokens that are not ASCII, such as
DeepSeek's, and adds tokens of its own past the end. So the added tokens are made again from the file.
"""

import json
from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Tokenizer
from transformers import TokenizersBackend

from app.sources.gguf_config import Header

_ROLES = ("bos_token", "eos_token", "unk_token", "pad_token")


def model_tokenizer(header: Header) -> TokenizersBackend:
    file = header.file
    built: TokenizersBackend = TokenizersBackend.from_pretrained(
        file.parent, gguf_file=file.name, local_files_only=True
    )
    if header.vocabulary("model") != "gpt2":
        return built
    return TokenizersBackend(
        tokenizer_object=_with_the_files_own_tokens(json.loads(built.backend_tokenizer.to_str()), header),
        chat_template=built.chat_template,
        add_bos_token=built.add_bos_token,
        add_eos_token=built.add_eos_token,
        **{role: getattr(built, role) for role in _ROLES},
    )


def _with_the_files_own_tokens(spec: dict[str, Any], header: Header) -> Tokenizer:
    spellings = {index: token for token, index in spec["model"]["vocab"].items()}
    merged = {token for left, right in spec["model"]["merges"] for token in (left, right, left + right)}
    added = []
    kinds = header.vocabulary("token_type") or []
    for index, (token, kind) in enumerate(zip(header.vocabulary("tokens"), kinds, strict=False)):
        is_mislabelled = spellings.get(index) != token and spellings.get(index) in merged
        if kind in (TokenType.CONTROL, TokenType.USER_DEFINED) and not is_mislabelled:
            spellings[index] = token
            added.append(AddedToken(token, normalized=False, special=kind == TokenType.CONTROL))
    spec["model"]["vocab"] = {token: index for index, token in spellings.items()}
    tokenizer = Tokenizer.from_str(json.dumps(spec | {"added_tokens": []}))
    tokenizer.add_tokens(added)
    return tokenizer
