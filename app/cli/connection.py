"""The HTTP client of the commands that call a running server."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import httpx2
import openai

from app.errors import ConfigError, LoadError, RemoteError

_API_KEY, _ADMIN_KEY = "ROUNDHOUSE_API_KEY", "ROUNDHOUSE_ADMIN_KEY"
_CONNECT_TIMEOUT_S = 5
_STATUS_TIMEOUT_S = 15  # these routes never wait on a model
_READ_TIMEOUT_S = 600  # an answer may wait for a sleeping model to load


class Connection:
    """A client of a running server, which reports each failure as a one-line error."""

    def __init__(self, url: str, prefer_admin: bool = True) -> None:
        self.url = _normalize_url(url)
        self._keys = {name: key for name in (_API_KEY, _ADMIN_KEY) if (key := _read_key(name))}
        if _API_KEY in self._keys and not prefer_admin:
            self._keys.pop(_ADMIN_KEY, None)
        first, *second = self._keys.values() or ["none"]  # the server takes whichever allows more
        on_loopback = urlsplit(self.url).hostname in ("127.0.0.1", "::1", "localhost")
        self.openai = openai.OpenAI(
            base_url=f"{self.url}/v1",
            api_key=first,
            default_headers={"X-Api-Key": second[0]} if second else None,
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

    def request(
        self, method: str, path: str, body: Any = None, query: dict[str, Any] | None = None, files: Any = None
    ) -> Any:
        """Call a route, and return its JSON. With `files`, the body is sent as a form."""
        options: Any = {"params": query or {}}
        if files:
            options["headers"] = {"Content-Type": "multipart/form-data"}
        content = {"body": body, "files": files} if method in ("POST", "PUT") else {}
        with self.translate_errors():
            send = getattr(self.openai, method.lower())
            reply = send(self.url + path, cast_to=object, options=options, **content)
        if not isinstance(reply, dict):
            raise RemoteError(f"{self.url} answers, but not as Roundhouse does. Check --url.")
        return reply

    def download(self, path: str, out: Path, **query: str) -> int:
        """Save a reply as the file `out` once all of it has arrived, and return its number of lines."""
        lines, partial = 0, out.with_name(f".{out.name}.partial")
        options: Any = {"params": query, "headers": {"X-Stainless-Raw-Response": "stream"}}
        try:
            with self.translate_errors(), partial.open("wb") as file:
                reply: Any = self.openai.get(self.url + path, cast_to=object, options=options)
                for chunk in reply.iter_bytes():
                    file.write(chunk)
                    lines += chunk.count(b"\n")
            partial.replace(out)
        except httpx2.HTTPError as error:
            raise RemoteError(f"The download from {self.url} broke off: {error}.") from None
        except OSError as error:
            raise LoadError(f"Cannot write {out}: {error.strerror}.") from None
        finally:
            with suppress(OSError):
                partial.unlink()
        return lines

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        """Re-raise an error of the OpenAI SDK as a RemoteError that tells the user what to do."""
        try:
            yield
        except openai.APIError as error:
            raise RemoteError(self._error_message(error), status=getattr(error, "status_code", 502)) from None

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
            case openai.AuthenticationError(body={"message": str(message)}) if (
                "missing or wrong" not in message
            ):
                if "needs the admin key" in message:
                    return f"This needs the admin key of {self.url}. Set {_ADMIN_KEY} to the server's own."
                return " ".join(message.split())
            case openai.AuthenticationError() if self._keys:
                return (
                    f"{self.url} refused the key in {' and '.join(self._keys)}. Set it to the server's own."
                )
            case openai.AuthenticationError():
                return f"{self.url} needs a key. Set {_API_KEY} to the server's own."
            case openai.APIError(body={"message": str(message)}):
                return " ".join(message.split())
            case openai.APIStatusError():
                return f"{self.url} answered {error.status_code}. Check --url, and the server's own output."
        return " ".join(error.message.split())


def _read_key(variable: str) -> str:
    key = os.environ.get(variable, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise ConfigError(f"{variable} has a character that no header can carry. Copy it again.")
    return key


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
