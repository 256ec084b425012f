"""Builds a model's tokenizer from the metadata of a GGUF file.

transformers builds it, and we mend the places in which that one gives other tokens than llama.cpp does.
"""

import json
from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, normalizers, pre_tokenizers
from transformers import TokenizersBackend
from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS

from app.sources.gguf_header import GgufHeader

_SPECIAL_TOKENS = ("bos_token", "eos_token", "unk_token", "pad_token")

# These are by the file's `tokenizer.ggml.pre`. transformers takes any name that it does not know for GPT-2's.
_LIKE_GPT2 = {
    *("gpt-2", "phi-2", "mpt", "olmo", "jais"),
    *("trillion", "granite-docling", "exaone4", "gigachat", "mellum"),
}
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"
_CJK = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
_DEEPSEEK_PUNCTUATION = r"\s?[!-/:-~" "\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+"
_SPLITS = {  # applied in order, each to the pieces of the one before
    **dict.fromkeys(["smollm", "starcoder", "refact", "command-r", "codeshell", "exaone"], (r"\p{N}", _GPT2)),
    **dict.fromkeys(["stablelm2", "hunyuan", "solar-open"], (GGUF_PRE_TOKENIZER_SPLITS["qwen2"],)),
    **dict.fromkeys(["glm4", "chatglm-bpe"], (GGUF_PRE_TOKENIZER_SPLITS["llama3"],)),
    "pixtral": (GGUF_PRE_TOKENIZER_SPLITS["tekken"],),
    "falcon": (r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}"),
    "deepseek-coder": (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, r"\p{N}"),
    "deepseek-llm": (
        r"[\r\n]",
        r"\s?[\p{Lu}\p{Ll}\p{Lt}]+",
        _DEEPSEEK_PUNCTUATION,
        r"\s+\z",
        _CJK,
        r"\p{N}+",
    ),
    "deepseek-v3": (
        r"\p{N}{1,3}",
        "[\u4e00-\u9fa5\u3040-\u30ff]+",
        r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+|"
        r" ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    ),
    "default": (r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}"),
}
# In these, a piece that is a token is taken whole, even if the merges would not reach it.
_WHOLE_PIECES = {
    *("llama3", "llama-v3", "llama-bpe", "falcon3", "falcon-h1"),
    *("midm-2.0", "lfm2", "tekken", "pixtral", "glm4"),
}
_PHI3_KEEPS_SPACE_AFTER = ("<unk>", "<s>", "<|endoftext|>")


def model_tokenizer(header: GgufHeader) -> TokenizersBackend:
    file = header.file
    built: TokenizersBackend = TokenizersBackend.from_pretrained(
        file.parent, gguf_file=file.name, local_files_only=True
    )
    if header.tokenizer("model") == "llama" and header.architecture in ("llama", "phi3"):
        _mend_sentencepiece(built.backend_tokenizer, header)
    if header.tokenizer("model") != "gpt2":
        return built
    spec = json.loads(built.backend_tokenizer.to_str())
    spec["model"]["ignore_merges"] |= header.tokenizer("pre") in _WHOLE_PIECES
    backend = _rebuild_added_tokens(spec, header)
    _mend_splitting(backend, header.tokenizer("pre"))
    return TokenizersBackend(
        tokenizer_object=backend,
        chat_template=built.chat_template,
        add_bos_token=built.add_bos_token,
        add_eos_token=built.add_eos_token,
        **{name: getattr(built, name) for name in _SPECIAL_TOKENS},
    )


def _mend_sentencepiece(backend: Tokenizer, header: GgufHeader) -> None:
    """Put a space before each stretch of text, even one that has one, unless the file says not to."""
    prefix = [] if header.tokenizer("add_space_prefix") is False else [normalizers.Prepend("\u2581")]
    backend.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", "\u2581")])
    backend.pre_tokenizer = None
    if header.architecture == "phi3":  # its markers swallow the white space after them
        markers = [
            t for t in backend.get_added_tokens_decoder().values() if t.content not in _PHI3_KEEPS_SPACE_AFTER
        ]
        backend.add_tokens(
            [AddedToken(t.content, rstrip=True, normalized=False, special=t.special) for t in markers]
        )


def _mend_splitting(backend: Tokenizer, name: str | None) -> None:
    """Split text as the vocabulary's merges were learnt. A file without a name is taken for GPT-2's."""
    if name in _SPLITS:
        steps = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in _SPLITS[name]]
        backend.pre_tokenizer = pre_tokenizers.Sequence(
            [*steps, pre_tokenizers.ByteLevel(False, use_regex=False)]
        )
    elif name and name not in _LIKE_GPT2 and name not in GGUF_PRE_TOKENIZER_SPLITS:
        raise ValueError(f"its pre-tokenizer '{name}' is unknown, so its texts would get the wrong tokens")


def _rebuild_added_tokens(spec: dict[str, Any], header: GgufHeader) -> Tokenizer:
    """Take the added tokens from the file.

    transformers rewrites control tokens that are not ASCII, such as DeepSeek's, and adds some past the end.
    """
    id_to_token = {index: token for token, index in spec["model"]["vocab"].items()}
    merged = {token for left, right in spec["model"]["merges"] for token in (left, right, left + right)}
    tokens, added = header.tokenizer("tokens"), []
    only_merged = merged - set(tokens)
    id_to_token = dict(enumerate(tokens)) | id_to_token  # a rewritten token may have displaced its twin
    for index, (token, kind) in enumerate(zip(tokens, header.tokenizer("token_type") or [], strict=False)):
        is_mislabelled = id_to_token[index] in only_merged
        if kind in (TokenType.CONTROL, TokenType.USER_DEFINED) and not is_mislabelled:
            id_to_token[index] = token
            added.append(AddedToken(token, normalized=False, special=kind == TokenType.CONTROL))
    spec["model"]["vocab"] = {token: index for index, token in id_to_token.items()}
    tokenizer = Tokenizer.from_str(json.dumps(spec | {"added_tokens": []}))
    tokenizer.add_tokens(added)
    return tokenizer
