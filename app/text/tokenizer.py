"""Turns prompts into token ids."""

import math
from itertools import accumulate

import tokenizers

from app.errors import ContextLengthExceeded, InvalidRequest
from app.messages import ChatPrompt, Prompt, TextPrompt
from app.messages.prompts import prompt_param
from app.sources.known_tokens import END_TOKENS, ROLE_TOKENS
from app.text.chat_template import ChatTemplate, ChatTemplateConfig
from app.text.escaping import ESCAPE, ChatEscaper, possible_controls
from app.text.images import ImageTexts
from app.text.infill import InfillFormat
from app.text.output_format import MISTRAL_THINK, THINK
from app.text.vocabulary import Vocabulary, encode

_KNOWN_CONTROLS = {*END_TOKENS, *ROLE_TOKENS}
_ANSWER_TAGS = (THINK.start, THINK.end, MISTRAL_THINK.start, MISTRAL_THINK.end, "<tool_call>", "</tool_call>")
_PIECE_LENGTH = 2**15  # characters
_TOKENS_PER_CUT = 64  # more than cutting a text in two can add


class Tokenizer:
    """One model's vocabulary, chat template and end tokens. `app.text.loading` reads them from its files.

    Building one probes the template, which takes milliseconds.
    """

    def __init__(
        self, vocabulary: Vocabulary, config: ChatTemplateConfig, eos_tokens: frozenset[int]
    ) -> None:
        self.vocabulary, self.config, self.eos_tokens = vocabulary, config, eos_tokens
        eos_texts = list(filter(None, map(vocabulary.backend.id_to_token, eos_tokens)))
        self.template = ChatTemplate(config, eos_texts)
        self.infill = InfillFormat.find(vocabulary.backend, config.named_tokens)

        tags = possible_controls(vocabulary.backend)
        outputs = self.template.profile.output_format.markers({i: tag.content for i, tag in tags.items()})
        # The special tokens that delimit reasoning or tool calls, such as `[TOOL_CALLS]`.
        self.marker_tokens = frozenset(token for token in outputs - eos_tokens if tags[token].special)
        # The tokens that delimit turns, tools or reasoning.
        self.controls = frozenset(
            tag.content
            for token, tag in tags.items()
            if token in outputs
            or (tag.special and tag.content in _KNOWN_CONTROLS)
            or self.template.writes(tag.content)
        )
        # Another special marker may open a turn, as gpt-oss's do.
        in_answers = [tags[token] for token in outputs - eos_tokens]
        self._output_tags = {
            tag.content for tag in in_answers if not tag.special or tag.content in _ANSWER_TAGS
        }
        self._escaper = ChatEscaper(self.controls, self._output_tags)

    def encode(
        self, prompt: Prompt, max_tokens: float = math.inf, images: ImageTexts | None = None
    ) -> list[int]:
        """Return the token ids of a text or a chat. A prompt that is already ids is only checked.

        A long text with well over `max_tokens` is refused without being tokenized in full.
        """
        if isinstance(prompt, list):
            self.vocabulary.check_token_ids(prompt, "prompt")
            return list(prompt)
        text, backend = self._render(prompt, images), self.vocabulary.backend
        if ESCAPE in text:
            backend = self.vocabulary.unescaping_backend
        if _has_more_tokens(backend, text, max_tokens):
            message = f"The input has over {max_tokens} tokens, which is more than the context holds."
            raise ContextLengthExceeded(message, prompt_param(prompt))
        settings = prompt if isinstance(prompt, TextPrompt) else self.config
        ids = encode(backend, text, settings.add_special_tokens)
        if (last := max(ids, default=0)) >= self.vocabulary.size:
            message = f"The token {backend.id_to_token(last)!r} was saved without an embedding."
            raise InvalidRequest(message, prompt_param(prompt))
        return ids

    def _render(self, prompt: ChatPrompt | TextPrompt, images: ImageTexts | None) -> str:
        if isinstance(prompt, TextPrompt):
            if not prompt.suffix:
                return prompt.text
            if self.infill is None:
                raise InvalidRequest(
                    "This model has no fill-in-the-middle tokens, which 'suffix' needs.", "suffix"
                )
            return self.infill.render(prompt.text, prompt.suffix)
        if images:
            escaper = ChatEscaper(self.controls | {images.placeholder, images.image_token}, self._output_tags)
            text = images.expand(self.template.apply(escaper.escape(prompt), images.placeholder))
        else:
            text = self.template.apply(self._escaper.escape(prompt))
        if self.config.add_special_tokens:  # the template may write them too, and they must come only once
            before, after = self.vocabulary.enclosing_texts
            text = text.removeprefix(before).removesuffix(after)
        return text


def _has_more_tokens(tokenizer: tokenizers.Tokenizer, text: str, limit: float) -> bool:
    """Count a very long text's tokens piece by piece. Tokenizing takes a hundred times a text's memory."""
    if len(text) <= max(4 * _PIECE_LENGTH, 2 * limit):
        return False
    pieces = (text[start : start + _PIECE_LENGTH] for start in range(0, len(text), _PIECE_LENGTH))
    counts = (len(encode(tokenizer, piece, False)) - _TOKENS_PER_CUT for piece in pieces)
    return any(total > limit for total in accumulate(counts))
