"""The HTTP client that `status` and `chat` use."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

import openai

from app.errors import ConfigError, RemoteError

_CONNECT_TIMEOUT_S = 5
_STATUS_TIMEOUT_S = 15  # these routes never wait on a model
_READ_TIMEOUT_S = 600  # an answer may wait for a sleeping model to load


class Connection:
    """A client of a running server, which reports each failure as a one-line error."""

    def __init__(self, url: str) -> None:
        self.url = _normalize_url(url)
        self._key = os.environ.get("ROUNDHOUSE_API_KEY", "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise ConfigError("ROUNDHOUSE_API_KEY has a character that no header can carry. Copy it again.")
        on_loopback = urlsplit(self.url).hostname in ("127.0.0.1", "::1", "localhost")
        self.openai = openai.OpenAI(
            base_url=f"{self.url}/v1",
            api_key=self._key or "none",
            max_retries=0,
            timeout=openai.Timeout(_READ_TIMEOUT_S, connect=_CONNECT_TIMEOUT_S),
            http_client=openai.DefaultHttpxClient(trust_env=not on_loopback),  # a proxy cannot reach loopback
        )

    def status(self) -> dict[str, Any]:
        with self.translate_errors():
            try:
                status = self._get("/status")
            except (openai.NotFoundError, ValueError):
                status = None
        if not (isinstance(status, dict) and isinstance(status.get("models"), dict)):
            raise RemoteError(f"{self.url} answers, but not as Roundhouse does. Check --url.")
        return status

    def is_ready(self) -> bool:
        with self.translate_errors():
            try:
                self._get("/ready")
            except openai.InternalServerError:
                return False
        return True

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        """Re-raise an error of the OpenAI SDK as a RemoteError that tells the user what to do."""
        try:
            yield
        except openai.APIError as error:
            raise RemoteError(self._error_message(error)) from None

    def _get(self, path: str) -> object:
        timeout = openai.Timeout(_STATUS_TIMEOUT_S, connect=_CONNECT_TIMEOUT_S)
        return self.openai.get(self.url + path, cast_to=object, options={"timeout": timeout})

    def _error_message(self, error: openai.APIError) -> str:
        match error:
            case openai.APITimeoutError():
                return f"{self.url} did not answer in time. Check --url, and the server's own output."
            case openai.APIConnectionError():
                cause = str(error.__cause__ or "").rpartition("] ")[2].rstrip(".") or "no connection"
                return (
                    f"No server answers at {self.url} ({cause}). "
                    "Start one with `roundhouse serve`, or give its address with --url."
                )
            case openai.AuthenticationError() if self._key:
                return f"{self.url} refused the key in ROUNDHOUSE_API_KEY. Set it to the server's own."
            case openai.AuthenticationError():
                return f"{self.url} needs a key. Set ROUNDHOUSE_API_KEY to the server's own."
            case openai.APIError(body={"message": str(message)}):
                return " ".join(message.split())
            case openai.APIStatusError():
                return f"{self.url} answered {error.status_code}. Check --url, and the server's own output."
        return " ".join(error.message.split())


def _normalize_url(url: str) -> str:
    """Return the server's base URL. Users may paste the API's URL or the console's, or omit the scheme."""
    text = url.strip()
    try:
        parts = urlsplit(text if "://" in text else f"http://{text}")
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    # A port alone would be read as a numeric address.
    if not valid or text.isdigit() or " " in text or not text.isprintable():
        raise ConfigError(f"'{url}' is not a server's URL. Write it as in --url http://127.0.0.1:8000.")
    return f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/').removesuffix('/v1')}"
