"""Parses a request message, within a limit on the work of doing so."""

from typing import TypeVar

from google.protobuf.message import DecodeError, Message
from google.protobuf.unknown_fields import UnknownFieldSet

from app.errors import InvalidRequest, RequestTooLarge

MessageT = TypeVar("MessageT", bound=Message)
MAX_FIELDS = 2**17  # an empty entry of a list takes two bytes to send, and a hundred to hold
_VARINT, _LENGTH_DELIMITED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}  # by wire type


def parse(message_type: type[MessageT], data: bytes) -> MessageT:
    """Return the message in `data`, or raise an error for the client."""
    try:
        if len(data) > 2 * MAX_FIELDS:
            _check_field_count(data)
        return message_type.FromString(data)
    except (DecodeError, LookupError):
        name = message_type.DESCRIPTOR.full_name
        raise InvalidRequest(f"The request is not a {name}, or has a string that is not UTF-8.") from None


def unknown_fields(message: Message) -> list[str]:
    """Name the fields of a message that our .proto lacks, by number, as the wire format has no names."""
    fields = UnknownFieldSet(message)
    return [f"field:{number}" for number in sorted({fields[i].field_number for i in range(len(fields))})]


def _check_field_count(data: bytes) -> None:
    position = 0
    for _ in range(MAX_FIELDS):
        tag, position = _read_varint(data, position)
        if (wire_type := tag & 7) in (_VARINT, _LENGTH_DELIMITED):
            value, position = _read_varint(data, position)
            position += value if wire_type == _LENGTH_DELIMITED else 0
        else:
            position += _FIXED_SIZES[wire_type]
        if position >= len(data):
            return
    raise RequestTooLarge(f"The request has over {MAX_FIELDS:,} fields and entries of lists.")


def _read_varint(data: bytes, position: int) -> tuple[int, int]:
    """Return the number at a position, and the position after it."""
    value = 0
    for index in range(10):
        value |= (data[position + index] & 0x7F) << 7 * index
        if data[position + index] < 0x80:
            return value, position + index + 1
    raise DecodeError
