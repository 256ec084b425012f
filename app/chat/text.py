"""From generated tokens to text that is safe to send."""

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream


class Detokenizer:
    """Gives only whole characters, however the tokens split them."""

    def __init__(self, tokenizer: Tokenizer, context: list[int]) -> None:
        """`context` is the text being continued. Some tokenizers drop the first space of a text."""
        self._tokenizer = tokenizer
        self._stream = DecodeStream(skip_special_tokens=True)
        for token in context[-8:]:
            self.push(token)

    def push(self, token: int) -> str:
        return self._stream.step(self._tokenizer, token) or ""


class StopStrings:
    """Holds back any text that may turn out to be the start of a stop string."""

    def __init__(self, stops: tuple[str, ...]) -> None:
        self._stops = [stop for stop in stops if stop]
        self._held = ""
        self.found = False

    def push(self, text: str) -> str:
        text = self._held + text
        # The one that is complete first wins, so that the result does not depend on how the text was cut.
        if hits := [(text.find(stop) + len(stop), text.find(stop)) for stop in self._stops if stop in text]:
            self._held, self.found = "", True
            return text[: min(hits)[1]]
        undecided = (i for i in range(len(text)) if any(stop.startswith(text[i:]) for stop in self._stops))
        safe = next(undecided, len(text))
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held
