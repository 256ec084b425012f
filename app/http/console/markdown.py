"""Renders a model's Markdown as sanitised HTML, for the console's Chat page."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated

import nh3
from fastapi import APIRouter
from markdown_it import MarkdownIt
from pydantic import Field

from app.http.replies import Json
from app.protocol.objects import RequestBody

router = APIRouter(include_in_schema=False)
MAX_CHARACTERS = 32_000  # the console shows a longer answer as plain text

# HTML in the source stays text. An image becomes a link, because loading it would tell its host of the chat.
_PARSER = MarkdownIt("js-default", {"breaks": True}).disable("image")
_BLOCKS = {"p", "pre", "blockquote", "hr", "ul", "ol", "li", "h1", "h2", "h3", "h4", "h5", "h6"}
_SANITISER = nh3.Cleaner(
    tags=_BLOCKS | {"table", "thead", "tbody", "tr", "th", "td", "a", "br", "code", "em", "s", "strong"},
    attributes={"*": set(), "a": {"href"}, "ol": {"start"}},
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
