"""Splits generated text into reasoning, content and tool calls."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from transformers.utils.chat_parsing import ResponseParser

from app.messages import ToolCallDelta
from app.text.detokenizer import StopChecker, TextRemover
from app.text.output_format import OutputSpec
from app.text.tool_parser import ToolCallParser


@dataclass
class ParsedOutput:
    """A stretch of output, split into its three kinds."""

    reasoning: str = ""
    content: str = ""
    tool_calls: tuple[ToolCallDelta, ...] = ()


class OutputParser:
    """A streaming parser for reasoning, content and tool calls. How the text is chunked makes no difference.

    transformers' `ResponseParser` separates the reasoning, and `ToolCallParser` finds the calls in the rest.
    Stop strings apply only to the content: they never cut reasoning or a tool call.
    """

    def __init__(
        self,
        spec: OutputSpec,
        stops: tuple[str, ...] = (),
        include_stop: bool = False,
        hidden: Collection[str] = (),
    ) -> None:
        """`hidden` are the special tokens that stop strings must see, and that the content must not show."""
        self.in_reasoning = False
        self.stop_checker = StopChecker(stops, include_stop)
        self.checks_stops = True  # False until `min_tokens` have been generated
        self._delimiters, self._hidden = TextRemover(spec.content_delimiters), TextRemover(hidden)
        self._parsed = ParsedOutput()
        self._tool_parser = ToolCallParser(spec.tool_call_format, spec.tools) if spec.tools else None
        self._strip_leading = ""  # the characters to drop from the start of the next text
        self._response_parser = ResponseParser(_response_template(spec), prefix="")
        if spec.reasoning_tags and spec.starts_in_reasoning:
            self.push(spec.reasoning_tags.start + "\n")

    @property
    def has_tool_calls(self) -> bool:
        return bool(self._tool_parser and self._tool_parser.num_calls)

    def push(self, text: str) -> None:
        """Parse more text. `take` returns the result."""
        self._handle_events(self._response_parser.feed(text))

    def finish(self) -> None:
        """End the output, which releases any text that was held back as a possible tag or stop string."""
        _, events = self._response_parser.finalize()
        self._handle_events(events)
        if self._tool_parser:
            self._add_piece(self._tool_parser.flush())
        self._flush_content()

    def take(self) -> ParsedOutput:
        """Return what has been parsed since the last call."""
        parsed, self._parsed = self._parsed, ParsedOutput()
        return parsed

    def _handle_events(self, events: list[dict[str, Any]]) -> None:
        for event in events:
            if event["type"] == "region_chunk":
                if text := event["text"].lstrip(self._strip_leading):
                    self._strip_leading = ""
                    self._add_text(event["field"], text)
            elif event["field"] == "tagged_reasoning":
                self.in_reasoning, self._strip_leading = event["type"] == "region_open", "\n"

    def _add_text(self, field: str, text: str) -> None:
        if field in ("tagged_reasoning", "reasoning"):
            self._parsed.reasoning += text
        else:
            for piece in self._tool_parser.push(text) if self._tool_parser else [text]:
                self._add_piece(piece)

    def _add_piece(self, piece: str | ToolCallDelta) -> None:
        """Append content, or a piece of a tool call. Pieces of the same call are merged."""
        parsed = self._parsed
        if self.stop_checker.stopped:
            return
        if isinstance(piece, str):
            self._add_content(self._delimiters.push(piece))
        elif parsed.tool_calls and (last := parsed.tool_calls[-1]).index == piece.index:
            merged = ToolCallDelta(last.index, last.arguments + piece.arguments, last.name)
            parsed.tool_calls = (*parsed.tool_calls[:-1], merged)
        else:
            self._flush_content()
            parsed.tool_calls += (piece,)

    def _add_content(self, text: str) -> None:
        self._parsed.content += self._hidden.push(self.stop_checker.push(text) if self.checks_stops else text)

    def _flush_content(self) -> None:
        if not self.stop_checker.stopped:
            self._add_content(self._delimiters.flush())
        self._parsed.content += self._hidden.push(self.stop_checker.flush()) + self._hidden.flush()


def _response_template(spec: OutputSpec) -> dict[str, Any]:
    """Build the template for `ResponseParser`. Text outside every field goes to `rest`, and is content."""
    fields = dict(spec.response_fields)
    content = fields.pop("content", {})
    fields["rest"] = {key: value for key, value in content.items() if key.startswith("close")}
    if content != fields["rest"]:
        fields["content"] = content
    if tags := spec.reasoning_tags:
        # The start tag counts only at the very beginning, because the content may mention it.
        start = rf"\A\s*{re.escape(tags.start)}"
        fields["tagged_reasoning"] = {"open_pattern": start, "close": ["\n" + tags.end, tags.end]}
    return {"start_anchor_pattern": r"\A", "fields": fields}
