"""Finds a GGUF model's control tokens, end tokens and sampling defaults, by llama.cpp's rules."""

from gguf import TokenType

from app.sources.gguf.header import Fields, GgufHeader
from app.sources.known_tokens import CODE_END_TOKENS, END_TOKENS, INFILL_TOKENS

# For each of a tokenizer's named tokens, the keys that may give its id.
_NAMED_TOKENS = {
    "bos_token": ["bos"],
    "eos_token": ["eos"],
    "unk_token": ["unknown"],
    "pad_token": ["padding"],
    "prefix_token": ["fim_pre", "prefix"],
    "suffix_token": ["fim_suf", "suffix"],
    "middle_token": ["fim_mid", "middle"],
}
_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}  # unless the file gives others
_SAMPLING_KEYS = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


def named_tokens(header: GgufHeader) -> dict[str, str | None]:
    """Return the texts of the tokens such as `bos_token`. None keeps transformers from adding its own."""
    ids = [(name, _token_id(header, key)) for name, keys in _NAMED_TOKENS.items() for key in keys]
    found = {name: header.tokenizer("tokens")[index] for name, index in ids if index is not None}
    return {"bos_token": None, "eos_token": None, "unk_token": None, "pad_token": None} | found


def token_types(header: GgufHeader) -> list[int]:
    """Return each token's type. Exporters often fail to mark the end tokens as control tokens."""
    tokens = header.tokenizer("tokens")
    types = header.tokenizer("token_type") or [TokenType.NORMAL] * len(tokens)
    known = {*_known_end_tokens(header), *(token for triple in INFILL_TOKENS for token in triple)}
    overrides = dict.fromkeys(known, TokenType.CONTROL) | _exceptions(header)
    return [overrides.get(token, kind) for token, kind in zip(tokens, types, strict=False)]


def generation_config(header: GgufHeader) -> Fields:
    """Return the content of a `generation_config.json`."""
    prefix = "general.sampling."
    given = {
        key.removeprefix(prefix): value for key, value in header.metadata.items() if key.startswith(prefix)
    }
    if samplers := [key for key in ("mirostat", "xtc_probability") if given.get(key)]:
        raise ValueError(f"its {prefix}{samplers[0]} asks for a sampler that is not implemented")
    if given.get("penalty_last_n") == 0:
        given.pop("penalty_repeat", None)
    config: Fields = {
        name: max(round(given[key], 6), 0) for key, name in _SAMPLING_KEYS.items() if key in given
    }
    return config | {"eos_token_id": _end_ids(header), "suppress_tokens": header.tokenizer("suppress_tokens")}


def _end_ids(header: GgufHeader) -> list[int]:
    tokens = header.tokenizer("tokens")
    ids = [_token_id(header, key) for key in ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")]
    declared = {tokens[index] for index in ids if index is not None} - _exceptions(header).keys()
    ends = declared | _known_end_tokens(header)
    return [index for index, token in enumerate(tokens) if token in ends]


def _token_id(header: GgufHeader, key: str) -> int | None:
    index: int | None = header.tokenizer(f"{key}_token_id")
    if index is not None and index < len(header.tokenizer("tokens")):
        return index
    return _SENTENCEPIECE_IDS.get(key) if header.tokenizer("model") == "llama" else None


def _known_end_tokens(header: GgufHeader) -> set[str]:
    """Return the texts that end a generation, whether or not the file says so."""
    undeclared = [key for key in CODE_END_TOKENS if _token_id(header, f"fim_{key}") is None]
    of_code = [token for key in undeclared for token in CODE_END_TOKENS[key]]
    return {*END_TOKENS, *of_code} - _exceptions(header).keys()


def _exceptions(header: GgufHeader) -> dict[str, TokenType]:
    """Return the end tokens of other models that mean something else in this one, with their types."""
    tokens, found = set(header.tokenizer("tokens")), {}
    if tokens & {"<|call|>", "<|calls|>"} and tokens & {"<|return|>", "<|flush|>"}:
        found["<|end|>"] = TokenType.CONTROL  # in gpt-oss, it ends only one message of a turn
    if "<|tool_response>" in tokens:
        found["</s>"] = TokenType.NORMAL  # in Gemma 4, it is an HTML tag
    return found
