"""From generated tokens to text that is safe to send."""

from collections.abc import Container

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream


class Detokenizer:
    """Gives only whole characters, however the tokens split them."""

    def __init__(self, tokenizer: Tokenizer, continuing: bool, markers: Container[int] = ()) -> None:
        """Some tokenizers drop the first space of a text, which one that is `continuing` must keep.

        Special tokens give no text, but for the `markers`.
        """
        self._markers = markers
        self._tokenizer = tokenizer
        self._stream = self._mid_text() if continuing else DecodeStream(skip_special_tokens=True)
        self._unsent: list[int] = []

    @property
    def waiting(self) -> bool:
        """Whether it holds part of a character."""
        return bool(self._unsent)

    def push(self, token: int) -> str:
        if token in self._markers:
            self._stream, self._unsent = self._mid_text(), []
            return str(self._tokenizer.id_to_token(token))
        self._unsent.append(token)
        try:
            text = self._stream.step(self._tokenizer, token)
        except Exception:  # with byte fallback, a stray byte also spoils the bytes before it, which are sent
            self._stream = self._mid_text()
            text = self._stream.step(self._tokenizer, self._unsent)
        if text:
            self._unsent = []
        return text or ""

    def _mid_text(self) -> DecodeStream:
        stream = DecodeStream(skip_special_tokens=True)
        stream.step(self._tokenizer, self._tokenizer.encode("a", add_special_tokens=False).ids)
        return stream


class StopStrings:
    """Holds back any text that may turn out to be the start of a stop string."""

    def __init__(self, stops: tuple[str, ...]) -> None:
        self._stops = [stop for stop in stops if stop]
        self._held = ""
        self.match: str | None = None

    @property
    def found(self) -> bool:
        return self.match is not None

    def push(self, text: str) -> str:
        text = self._held + text
        # The one that is complete first wins, so that the result does not depend on how the text was cut.
        if hits := [(text.find(stop) + len(stop), text.find(stop)) for stop in self._stops if stop in text]:
            end, start = min(hits)
            self._held, self.match = "", text[start:end]
            return text[:start]
        undecided = (i for i in range(len(text)) if any(stop.startswith(text[i:]) for stop in self._stops))
        safe = next(undecided, len(text))
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held
