"""Tokenizes a query and a document as a prompt, for a language model that reranks."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from jinja2 import TemplateError
from tokenizers import Tokenizer

from app.encoders.models.tokenizer import PairTokenizer, TokenizedInput
from app.errors import LoadError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Renderer = Callable[[str, str], str]  # from a query and a document to the prompt

# Qwen3-Reranker was trained on this prompt, which its first release has in no file.
_QWEN3_INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"
_QWEN3_PROMPT = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the "
    'Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
    "<Instruct>: {}\n<Query>: {}\n<Document>: {}<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
)


def choose_renderer(
    tokenizer: "PreTrainedTokenizerBase",
    template: Any,
    instruction: str,
    settings: dict[str, Any],
    form: str | None,
) -> Renderer:
    """Use the chat template if it has the roles `query` and `document`, as sentence-transformers does."""
    options = (settings.get("processing_kwargs") or {}).get("chat_template") or {}
    options = {key: value for key, value in options.items() if key != "restore_suffix"}

    def render(query: str, document: str) -> str:
        turns = [("system", instruction)] * bool(instruction) + [("query", query), ("document", document)]
        messages: list[Any] = [
            {"role": role, "content": [{"type": "text", "text": text}] if form == "structured" else text}
            for role, text in turns
        ]
        return str(tokenizer.apply_chat_template(messages, chat_template=template, tokenize=False, **options))

    with suppress(TemplateError):
        if template and all(probe in render("QUERY?", "DOCUMENT!") for probe in ("QUERY?", "DOCUMENT!")):
            return render
    if all(
        tokenizer.backend_tokenizer.token_to_id(token) is not None for token in ("<|im_start|>", "<think>")
    ):
        return partial(_QWEN3_PROMPT.format, instruction or _QWEN3_INSTRUCTION)
    raise LoadError(
        f"The model in {tokenizer.name_or_path} has no scoring head, and no chat template with the roles "
        "`query` and `document`."
    )


class ChatPairTokenizer(PairTokenizer):
    """A `PairTokenizer` that puts a pair into a prompt. Truncation cuts the texts, and never the prompt."""

    def __init__(self, backend: Tokenizer, max_length: int, render: Renderer) -> None:
        self._render = render
        super().__init__(backend, max_length)

    def _measure_template(self) -> int:
        first, second = (self._encode_prompt("a", text) for text in "ab")
        self._suffix_length = [a == b for a, b in zip(first[::-1], second[::-1], strict=False)].index(False)
        return len(first) - 2

    def _join(self, texts: Sequence[str], kept: Sequence[list[int]], truncated: bool) -> TokenizedInput:
        if truncated:
            texts = [
                self._kept_text(text, len(ids), index)
                for index, (text, ids) in enumerate(zip(texts, kept, strict=True))
            ]
        ids = self._encode_prompt(*texts)
        if (excess := len(ids) - self._max_length) > 0:  # tokens can split otherwise beside the prompt's
            end = len(ids) - self._suffix_length
            return TokenizedInput(ids[: end - excess] + ids[end:], truncated=True)
        return TokenizedInput(ids, truncated)

    def _kept_text(self, text: str, count: int, index: int) -> str:
        """Return the part of a text that has `count` tokens. `index` is 1 for the document."""
        text = self._clip(text)
        offsets = self._tokenizer.encode(text, add_special_tokens=False).offsets
        offsets = offsets[: self._max_document_tokens if index else None]
        kept = offsets[len(offsets) - count :] if self._truncate_left else offsets[:count]
        return text[kept[0][0] if self._truncate_left else 0 : kept[-1][1]] if kept else ""

    def _encode_prompt(self, query: str, document: str) -> list[int]:
        [encoding] = self._tokenizer.encode_batch_fast(
            [self._render(query, document)], add_special_tokens=False
        )
        ids: list[int] = encoding.ids
        return ids
