"""Incremental detokenization and stop strings: both hold text back until it is safe to send."""

import re
from collections.abc import Collection, Container

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream


class IncrementalDetokenizer:
    """Turns tokens into text one at a time. It returns only whole characters, however the tokens split them.

    Some tokenizers drop the first space of a text. That space is kept if the output `continues_prompt`.
    Special tokens give no text, except the `marker_tokens`, which delimit reasoning and tool calls.
    """

    def __init__(
        self, tokenizer: Tokenizer, continues_prompt: bool, marker_tokens: Container[int] = ()
    ) -> None:
        self._marker_tokens = marker_tokens
        self._tokenizer = tokenizer
        self._stream = self._primed_stream() if continues_prompt else DecodeStream(skip_special_tokens=True)
        self._pending_tokens: list[int] = []

    @property
    def has_partial_character(self) -> bool:
        return bool(self._pending_tokens)

    def push(self, token: int) -> str:
        """Return the text that `token` completes, which may be empty."""
        if token in self._marker_tokens:
            self._stream, self._pending_tokens = self._primed_stream(), []
            return str(self._tokenizer.id_to_token(token))
        self._pending_tokens.append(token)
        try:
            text = self._stream.step(self._tokenizer, token)
        except Exception:  # with byte fallback, an invalid byte also changes text that was already sent
            self._stream = self._primed_stream()
            text = self._stream.step(self._tokenizer, self._pending_tokens)
        if text:
            self._pending_tokens = []
        return text or ""

    def _primed_stream(self) -> DecodeStream:
        """Return a stream that has already decoded a word, so that it keeps a leading space."""
        stream = DecodeStream(skip_special_tokens=True)
        stream.step(self._tokenizer, self._tokenizer.encode("a", add_special_tokens=False).ids)
        return stream


class _TextFilter:
    """The base class of a filter that looks for some texts in a stream, and may see only a part of one."""

    _held = ""

    def flush(self) -> str:
        """Return the text that was held back."""
        held, self._held = self._held, ""
        return held

    def _hold_back(self, text: str, targets: list[str]) -> str:
        """Hold the longest ending that one of the targets starts with, and return the text before it."""
        undecided = (i for i in range(len(text)) if any(target.startswith(text[i:]) for target in targets))
        safe_length = next(undecided, len(text))
        self._held = text[safe_length:]
        return text[:safe_length]


class StopChecker(_TextFilter):
    """Finds the first stop string in streamed text, and holds back text that may be the start of one."""

    def __init__(self, stops: tuple[str, ...], include_stop: bool = False) -> None:
        self._include_stop = include_stop
        self._stops = [stop for stop in stops if stop]
        self.stop_string: str | None = None  # the one that was found

    @property
    def stopped(self) -> bool:
        return self.stop_string is not None

    def push(self, text: str) -> str:
        """Return the text that is now safe to send."""
        text = self._held + text
        # The stop string that ends first wins, so that the result does not depend on how text is chunked.
        if hits := [(text.find(stop) + len(stop), text.find(stop)) for stop in self._stops if stop in text]:
            end, start = min(hits)
            self._held, self.stop_string = "", text[start:end]
            return text[: end if self._include_stop else start]
        return self._hold_back(text, self._stops)


class TextRemover(_TextFilter):
    """Removes some texts from streamed text, and holds back what may be the start of one."""

    def __init__(self, unwanted: Collection[str]) -> None:
        self._unwanted = sorted(unwanted, key=len, reverse=True)

    def push(self, text: str) -> str:
        """Return the text that is now safe to send."""
        if not self._unwanted:
            return text
        text = re.sub("|".join(map(re.escape, self._unwanted)), "", self._held + text)
        return self._hold_back(text, self._unwanted)
