"""Renders a model's Markdown as sanitised HTML, for the console's Chat page."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated

import nh3
from fastapi import APIRouter
from markdown_it.common.utils import escapeHtml
from markdown_it.token import Token
from pydantic import Field

from app.http.console.lossless import lossless_parser
from app.http.replies import Json
from app.protocol.objects import RequestBody

router = APIRouter(include_in_schema=False)
MAX_CHARACTERS = 32_000  # the console shows a longer answer as plain text

_PARSER = lossless_parser()
_BLOCKS = {"p", "pre", "blockquote", "hr", "ul", "ol", "li", "h1", "h2", "h3", "h4", "h5", "h6"}
_INLINES = {"a", "br", "code", "em", "s", "small", "strong"}
_SANITISER = nh3.Cleaner(
    tags=_BLOCKS | _INLINES | {"table", "thead", "tbody", "tr", "th", "td"},
    attributes={"*": set(), "a": {"href"}, "li": {"value"}},
    set_tag_attribute_values={"a": {"target": "_blank"}},
    url_schemes={"http", "https", "mailto"},
    url_relative="deny",
)
# One thread of its own, so that rendering takes neither the event loop nor the threads that format replies.
_EXECUTOR = ThreadPoolExecutor(1, thread_name_prefix="markdown")


class MarkdownRequest(RequestBody):
    """A text to render."""

    text: Annotated[str, Field(max_length=MAX_CHARACTERS)]


@router.post("/console/markdown")
async def render(body: MarkdownRequest) -> Json:
    return Json({"html": await asyncio.get_running_loop().run_in_executor(_EXECUTOR, to_html, body.text)})


def to_html(text: str) -> str:
    return _SANITISER.clean(_PARSER.render(text))


def _render_fence(_renderer: object, tokens: list[Token], index: int, *_: object) -> str:
    """Show what follows the opening fence too. It is mostly a language, but may be a path or code."""
    info, code = escapeHtml(tokens[index].info.strip()), escapeHtml(tokens[index].content)
    return f"<pre>{info and f'<small>{info}</small>'}<code>{code}</code></pre>\n"


_PARSER.add_render_rule("fence", _render_fence)
