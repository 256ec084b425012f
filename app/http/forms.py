"""Parses a multipart form as it arrives. Starlette's parser would spool it, and accept one that is cut."""

from collections.abc import AsyncIterator
from dataclasses import dataclass

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from app.errors import InvalidRequest


@dataclass(frozen=True)
class FormPart:
    """The start of one part of a form."""

    name: str
    filename: str | None  # None for a field that is no file


async def read_form(content_type: str, chunks: AsyncIterator[bytes]) -> AsyncIterator[FormPart | bytes]:
    """Yield each part's start, followed by the pieces of its content."""
    events: list[FormPart | bytes | None] = []  # None is the closing boundary
    name, value, disposition = bytearray(), bytearray(), bytearray()

    def end_header() -> None:
        if name.lower() == b"content-disposition":
            disposition[:] = value
        del name[:], value[:]

    def start_part() -> None:
        _, options = parse_options_header(bytes(disposition))
        disposition.clear()
        texts = {key: text.decode(errors="replace") for key, text in options.items()}
        events.append(FormPart(texts.get(b"name", ""), texts.get(b"filename")))

    if not (boundary := parse_options_header(content_type)[1].get(b"boundary")):
        raise InvalidRequest("The form's Content-Type has no boundary.")
    is_closed = False
    try:
        parser = MultipartParser(
            boundary,
            {
                "on_header_field": lambda data, start, end: name.extend(data[start:end]),
                "on_header_value": lambda data, start, end: value.extend(data[start:end]),
                "on_header_end": end_header,
                "on_headers_finished": start_part,
                "on_part_data": lambda data, start, end: events.append(data[start:end]),
                "on_end": lambda: events.append(None),
            },
        )
        async for chunk in chunks:
            parser.write(chunk)
            is_closed |= None in events
            for event in filter(None, events):
                yield event
            events.clear()
    except FormParserError as error:
        raise InvalidRequest(f"The form cannot be read: {str(error).rstrip('.')}.") from None
    if not is_closed:
        raise InvalidRequest("The form is cut short: it has no closing boundary.")
