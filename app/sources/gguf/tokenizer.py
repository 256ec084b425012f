"""Builds a model's tokenizer from the metadata of a GGUF file.

transformers builds it, and we mend the places in which that one gives other tokens than llama.cpp does.
"""

import json
import re
from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, normalizers, pre_tokenizers
from transformers import TokenizersBackend
from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS

from app.sources.gguf.header import GgufHeader
from app.sources.gguf.tokens import named_tokens, token_types
from app.sources.tokenizer_files import CHATS_GET_SPECIAL_TOKENS

_ADDED_TYPES = (TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.UNKNOWN)  # matched whole in any text
_CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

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
_SPLITS["joyai-llm"] = _SPLITS["deepseek-v3"]  # the name in DeepSeek-V4's files
# These start a text with a BOS, unless the file says otherwise.
_ADDS_BOS = {
    *("llama3", "llama-v3", "llama-bpe", "falcon3", "falcon-h1"),
    *("midm-2.0", "jina-v5-nano", "lfm2", "tekken", "pixtral"),
}
# In these, a piece that is a token is taken whole, even if the merges would not reach it.
_WHOLE_PIECES = {*_ADDS_BOS, "glm4"}
_PHI3_KEEPS_SPACE_AFTER = ("<unk>", "<s>", "<|endoftext|>")


def model_tokenizer(header: GgufHeader) -> TokenizersBackend:
    """Return a tokenizer that gives a text or a chat the tokens that llama-server gives it."""
    model, pre = header.tokenizer("model"), header.tokenizer("pre")
    backend = _build_backend(header)
    if model == "llama":
        _mend_sentencepiece(backend, header)
    elif header.tokenizer("metaspace.prepend_scheme") not in (None, "never"):
        raise ValueError("its tokenizer.ggml.metaspace.prepend_scheme is not implemented")
    elif model == "gpt2":
        _mend_splitting(backend, pre or "default")

    add_bos = header.tokenizer("add_bos_token")
    if add_bos is None:
        add_bos = model == "llama" or pre in _ADDS_BOS
    return TokenizersBackend(
        tokenizer_object=backend,
        chat_template=_chat_templates(header),
        add_bos_token=add_bos or model == "gemma4",  # early files of Gemma 4 wrongly say that it has none
        add_eos_token=bool(header.tokenizer("add_eos_token")),
        **named_tokens(header),
        **{CHATS_GET_SPECIAL_TOKENS: True},
    )


def _build_backend(header: GgufHeader) -> Tokenizer:
    """Let transformers build the tokenizer, but take its added tokens from the file alone."""
    file, tokens, types = header.file, header.tokenizer("tokens"), token_types(header)
    built = TokenizersBackend.from_pretrained(file.parent, gguf_file=file.name, local_files_only=True)
    spec = json.loads(built.backend_tokenizer.to_str())
    added = {index: token for index, token in enumerate(tokens) if types[index] in _ADDED_TYPES}
    if header.tokenizer("model") == "gpt2":
        spec["model"]["ignore_merges"] |= header.tokenizer("pre") in _WHOLE_PIECES
        _restore_spellings(spec["model"], tokens, added)
    elif (
        not header.tokenizer("merges")
        and len(set((header.tokenizer("scores") or [])[: len(tokens) // 2])) == 1
    ):
        # A file that was made without `tokenizer.model` has one score for all tokens. The ids still give the
        # order in which the merges were learnt, though llama.cpp does not use them.
        ids = spec["model"]["vocab"]
        spec["model"]["merges"].sort(key=lambda pair: (ids["".join(pair)], ids[pair[0]]))
    backend = Tokenizer.from_str(json.dumps(spec | {"added_tokens": []}))
    backend.add_tokens(
        [
            AddedToken(token, normalized=False, special=types[index] != TokenType.USER_DEFINED)
            for index, token in added.items()
            if token in spec["model"]["vocab"]
        ]
    )
    return backend


def _chat_templates(header: GgufHeader) -> str | dict[str, str] | None:
    """Return the file's templates. Like llama-server we fall back on ChatML, but only with its tokens."""
    default, tool_use = (header.metadata.get(f"tokenizer.chat_template{name}") for name in ("", ".tool_use"))
    if default == "chatml" or (not default and "<|im_start|>" in header.tokenizer("tokens")):
        default = tool_use or _CHATML
    return {"default": default or tool_use, "tool_use": tool_use} if tool_use else default


def _mend_sentencepiece(backend: Tokenizer, header: GgufHeader) -> None:
    """Put a space before each stretch of text, even one that has one, unless the file says not to."""
    prefix = [] if header.tokenizer("add_space_prefix") is False else [normalizers.Prepend("\u2581")]
    backend.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", "\u2581")])
    backend.pre_tokenizer = None
    names = f"{header.architecture} {header.metadata.get('general.name')}"
    if re.search("(?i)phi-?3", names):  # its markers swallow the white space after them
        markers = [
            t for t in backend.get_added_tokens_decoder().values() if t.content not in _PHI3_KEEPS_SPACE_AFTER
        ]
        backend.add_tokens(
            [AddedToken(t.content, rstrip=True, normalized=False, special=t.special) for t in markers]
        )


def _mend_splitting(backend: Tokenizer, name: str) -> None:
    """Split text as the vocabulary's merges were learnt."""
    if name in _SPLITS:
        steps = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in _SPLITS[name]]
        backend.pre_tokenizer = pre_tokenizers.Sequence(
            [*steps, pre_tokenizers.ByteLevel(False, use_regex=False)]
        )
    elif name not in _LIKE_GPT2 and name not in GGUF_PRE_TOKENIZER_SPLITS:
        raise ValueError(f"its pre-tokenizer '{name}' is unknown, so its texts would get the wrong tokens")


def _restore_spellings(bpe: dict[str, Any], tokens: list[str], added: dict[int, str]) -> None:
    """Undo transformers' rewriting of the added tokens that are not ASCII, such as DeepSeek's."""
    # A rewritten token may have overwritten one with the same text, so the file's tokens fill any gaps.
    id_to_token = dict(enumerate(tokens)) | {index: token for token, index in bpe["vocab"].items()}
    merged = {token for left, right in bpe["merges"] for token in (left, right, left + right)}
    mislabelled = merged - set(tokens)
    id_to_token |= {index: token for index, token in added.items() if id_to_token[index] not in mislabelled}
    bpe["vocab"] = {token: index for index, token in id_to_token.items()}
