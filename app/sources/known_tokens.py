"""Tokens whose part is known only from their text, because models' files do not declare it."""

_SPACE, _BAR = "\u2581", "\uff5c"  # SentencePiece's space, and the wide bar in DeepSeek's tokens

# llama.cpp ends a generation at any of these.
END_TOKENS = (
    *(
        "<|endoftext|>",
        "<|end_of_text|>",
        "</s>",
        "<eos>",
        "[EOS]",
        f"<{_BAR}end{_SPACE}of{_SPACE}sentence{_BAR}>",
    ),
    *("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|end|>", "<end_of_turn>", "<turn|>", "[e~["),
    *("<EOT>", "_<EOT>", "[EOT]", "<end_of_utterance>", "<|ifm|im_end|>"),
    *("<|return|>", "<|call|>", "<|calls|>", "<|flush|>", "<|tool_response>"),
)
# These open a turn in the models that have them, even if a template has no use for some.
ROLE_TOKENS = (
    *("<|system|>", "<|developer|>", "<|user|>", "<|assistant|>", "<|tool|>", "<|observation|>"),
    *("<|im_start|>", "<|start_header_id|>", "<|end_header_id|>", "<start_of_turn>"),
    *("[INST]", "[/INST]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[TOOL_RESULTS]", "[/TOOL_RESULTS]"),
)
# llama.cpp also ends a generation at a code model's tokens for padding, a repository and the next file.
CODE_END_TOKENS = {
    "pad": ("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    "rep": ("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    "sep": ("<|file_sep|>", "<|plamo:file_separator|>"),
}
INFILL_END_TOKENS = (
    *(token for tokens in CODE_END_TOKENS.values() for token in tokens),
    *("<|endoftext|>", "<|end_of_text|>", f"{_SPACE}<EOT>", "<file_sep>", "<|file_separator|>"),
)
# The tokens that go before a prefix, a suffix and the middle.
INFILL_TOKENS = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),
    ("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),
    ("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),
    ("<|prefix|>", "<|suffix|>", "<|middle|>"),
    ("<PRE>", "<SUF>", "<MID>"),
    (f"{_SPACE}<PRE>", f"{_SPACE}<SUF>", f"{_SPACE}<MID>"),
    (f"<{_BAR}fim{_SPACE}begin{_BAR}>", f"<{_BAR}fim{_SPACE}hole{_BAR}>", f"<{_BAR}fim{_SPACE}end{_BAR}>"),
    ("[PREFIX]", "[SUFFIX]", "[MIDDLE]"),
)
