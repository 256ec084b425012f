"""Limits the work of parsing the JSON in a request."""

from app.errors import RequestTooLarge

# Parsing JSON cannot be interrupted. These keep it under about 0.2 s, whatever the body's size.
MAX_VALUES = 2**21
MAX_KEYS_AND_CONTAINERS = 2**18


class JsonCounter:
    """Counts the values in a JSON text as its pieces arrive, without parsing it."""

    def __init__(self) -> None:
        self.values = self.keys_and_containers = 0
        self._in_string = False
        self._backslash = b""  # if the last piece ended in the middle of an escape

    def add(self, piece: bytes) -> None:
        text = (self._backslash + piece).replace(b"\\\\", b"").replace(b'\\"', b"")
        self._backslash = b"\\" * text.endswith(b"\\")
        parts = text.split(b'"')
        structure = b"".join(parts[self._in_string :: 2])
        self._in_string ^= len(parts) % 2 == 0
        containers = structure.count(b"[") + structure.count(b"{")
        self.values += containers + structure.count(b",")
        self.keys_and_containers += containers + structure.count(b":")

    def check(self) -> None:
        """Raise if the text so far would take too long to parse."""
        if self.values > MAX_VALUES:
            raise RequestTooLarge(f"The request body has over {MAX_VALUES:,} JSON values.")
        if self.keys_and_containers > MAX_KEYS_AND_CONTAINERS:
            raise RequestTooLarge(
                f"The request body has over {MAX_KEYS_AND_CONTAINERS:,} JSON keys, arrays and objects."
            )
