"""From generated text to reasoning, content and tool calls, the same however the text is cut."""

import re
from dataclasses import dataclass
from typing import Any

from transformers.utils.chat_parsing import ResponseParser

from app.messages import CallDelta
from app.text.detokenizer import StopStrings
from app.text.tool_parser import CallReader
from app.text.turn import Turn


@dataclass
class Parts:
    reasoning: str = ""
    text: str = ""
    calls: tuple[CallDelta, ...] = ()


class Parser:
    """Stop strings apply to the content alone: they cut neither a thought nor a call."""

    def __init__(self, turn: Turn, stops: tuple[str, ...] = ()) -> None:
        self.thinking = False
        self.stops = StopStrings(stops)
        self._parts = Parts()
        self._reader = CallReader(turn.calls, [tool.name for tool in turn.tools]) if turn.tools else None
        self._padding = ""  # the characters to drop from the start of the next text
        self._regions = ResponseParser(_template(turn), prefix="")
        if turn.thought and turn.opened:
            self.push(turn.thought.opening + "\n")

    @property
    def called(self) -> bool:
        return bool(self._reader and self._reader.count)

    def push(self, text: str) -> None:
        self._handle(self._regions.feed(text))

    def finish(self) -> None:
        self._handle(self._regions.finalize()[1])
        if self._reader:
            self._add(self._reader.flush())
        self._parts.text += self.stops.flush()

    def take(self) -> Parts:
        """All that has been settled since the last call."""
        parts, self._parts = self._parts, Parts()
        return parts

    def _handle(self, events: list[dict[str, Any]]) -> None:
        for event in events:
            if event["type"] == "region_chunk":
                if text := event["text"].lstrip(self._padding):
                    self._padding = ""
                    self._route(event["field"], text)
            elif event["field"] == "thought":
                self.thinking, self._padding = event["type"] == "region_open", "\n"

    def _route(self, region: str, text: str) -> None:
        if region in ("thought", "reasoning"):
            self._parts.reasoning += text
        else:
            for piece in self._reader.push(text) if self._reader else [text]:
                self._add(piece)

    def _add(self, piece: str | CallDelta) -> None:
        parts = self._parts
        if self.stops.found:
            return
        if isinstance(piece, str):
            parts.text += self.stops.push(piece)
        elif parts.calls and (last := parts.calls[-1]).index == piece.index:
            joined = CallDelta(last.index, last.arguments + piece.arguments, last.name)
            parts.calls = (*parts.calls[:-1], joined)
        else:
            parts.text += self.stops.flush()
            parts.calls += (piece,)


def _template(turn: Turn) -> dict[str, Any]:
    """A response template for transformers. Text outside every region is content too."""
    fields = dict(turn.regions)
    content = fields.pop("content", {})
    fields["rest"] = {key: value for key, value in content.items() if key.startswith("close")}
    if content != fields["rest"]:
        fields["content"] = content
    if thought := turn.thought:
        # Only at the very start, for an answer may well mention the tag.
        opening = rf"\A\s*{re.escape(thought.opening)}"
        fields["thought"] = {"open_pattern": opening, "close": ["\n" + thought.closing, thought.closing]}
    return {"start_anchor_pattern": r"\A", "fields": fields}
