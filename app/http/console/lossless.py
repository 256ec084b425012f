"""A Markdown parser that removes only what is plainly markup.

Models write code, paths and arithmetic without fences. CommonMark would read `2*3*4` as 234, `__init__` as
init, and `a[i](x)` as a link, and it drops backslashes, a table's surplus cells and a list's own numbers.
"""

import re
from collections import Counter
from collections.abc import Iterator

from markdown_it import MarkdownIt
from markdown_it.rules_core import StateCore
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token

# Text without spaces, such as Chinese, may touch a pair of stars.
_START, _END = r"(?<![A-Za-z0-9_*~/\\)\]])", r"(?![A-Za-z0-9_*~/(])"
_URL = r"(?P<url>(?:https?://|mailto:)(?:[^\s()<>]|\([^\s()<>]*\))++)"
_PHRASE = r"""(?=[\w`\["'“$(])(?P<text>(?:`[^`\n]++`|[^`\n*]|\*(?!\*))++)(?<![\s/])"""
_WORDS = r"(?P<text>[^\W_][\w ,'\u2019-]*+[!?]?)(?<![ ,])"
_SPANS = [
    (tag, re.compile(pattern))
    for tag, pattern in (
        ("strong", rf"{_START}(?P<stars>\*\*\*?){_PHRASE}(?P=stars){_END}"),
        ("em", rf"(?<!\w){_START}\*{_WORDS}\*{_END}(?!\w)"),
        ("s", rf"{_START}~~{_WORDS}~~{_END}"),
        ("a", rf"\[(?P<text>[^\[\]\n]++)\]\({_URL}\)"),
        ("a", rf"<(?P<text>{_URL})>"),
    )
]
# What a line may lose: its quote, list and heading marks, or a fence, or all of a rule.
_LINE_MARKUP = re.compile(
    r"^(?:[ \t]+\+[ \t]|[ \t]*(?:>|[*-]|(?:0|[1-9]\d*)[.)])(?:[ \t]|$))*+"
    r"[ \t]*(?:#{1,6}[ \t]|`{3,}|~{3,}|[-*_]{3,}[ \t]*$)?",
    re.MULTILINE,
)
_TABLE_MARKUP = re.compile(r"^[ \t>|:]*-[ \t|:-]*$|\\?\|", re.MULTILINE)


def lossless_parser() -> MarkdownIt:
    """HTML in the source stays text. An image becomes a link, because loading it would tell its host."""
    parser = MarkdownIt("zero", {"breaks": True})
    parser.enable(["blockquote", "code", "fence", "heading", "hr", "list", "table", "backticks", "newline"])
    parser.inline.ruler.push("span", _span)
    parser.core.ruler.after("block", "keep_characters", _keep_characters)
    return parser


def _span(state: StateInline, silent: bool) -> bool:
    """An inline rule for emphasis and links. It takes only stars that stand around words."""
    for tag, pattern in _SPANS:
        if match := pattern.match(state.src, state.pos, end := state.posMax):
            state.push("span_open", tag, 1).attrs = {"href": match["url"]} if tag == "a" else {}
            if match["text"] == match.groupdict().get("url"):
                state.push("text", "", 0).content = match["text"]
            else:
                state.pos, state.posMax = match.span("text")
                state.md.inline.tokenize(state)
            state.push("span_close", tag, -1)
            state.pos, state.posMax = match.end(), end
            return True
    return False


def _keep_characters(state: StateCore) -> None:
    """A core rule that shows a block as it was written, if parsing it has lost more than its markup."""
    lines, tokens = state.src.split("\n"), []
    for block in _top_level_blocks(state.tokens):
        source = "\n".join(lines[slice(*block[0].map or ())])
        tokens += block if _is_whole(block, source) else [Token("code_block", "code", 0, content=source)]
    state.tokens = tokens
    for token in tokens:
        if token.type == "list_item_open" and token.info:
            token.attrSet("value", token.info)


def _top_level_blocks(tokens: list[Token]) -> Iterator[list[Token]]:
    start = 0
    for end, token in enumerate(tokens, 1):
        if token.level == 0 and token.nesting <= 0:
            yield tokens[start:end]
            start = end


def _is_whole(block: list[Token], source: str) -> bool:
    text = _LINE_MARKUP.sub("", source)
    if any(token.type == "table_open" for token in block):
        text = _TABLE_MARKUP.sub("", text)
    kept = "".join(token.content + token.info * (token.type == "fence") for token in block)
    return Counter("".join(text.split())) <= Counter(kept)
