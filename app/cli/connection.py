"""The HTTP client of the commands that call a running server."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import httpx2

from app.errors import ConfigError, LoadError, RemoteError

TIMED_OUT = "timed_out"  # the code of an error when the server did not answer in time
_API_KEY, _ADMIN_KEY = "ROUNDHOUSE_API_KEY", "ROUNDHOUSE_ADMIN_KEY"
_CONNECT_TIMEOUT_S = 5
_STATUS_TIMEOUT_S = 15  # these routes never wait on a model
_READ_TIMEOUT_S = 600  # an answer may wait for a sleeping model to load


class Connection:
    """A client of a running server, which raises each failure as a RemoteError that says what to do."""

    def __init__(self, url: str, prefer_admin: bool = True) -> None:
        self.url = _normalize_url(url)
        self._keys = {name: key for name in (_API_KEY, _ADMIN_KEY) if (key := _read_key(name))}
        if _API_KEY in self._keys and not prefer_admin:
            self._keys.pop(_ADMIN_KEY, None)
        # Of two keys, the server takes the one that allows more.
        headers = dict(zip(("Authorization", "X-Api-Key"), self._keys.values(), strict=False))
        if headers:
            headers["Authorization"] = f"Bearer {headers['Authorization']}"
        on_loopback = urlsplit(self.url).hostname in ("127.0.0.1", "::1", "localhost")
        # A proxy from the environment could not reach loopback.
        self.http = httpx2.Client(headers=headers, follow_redirects=True, trust_env=not on_loopback)

    def status(self) -> dict[str, Any]:
        try:
            status = self.request("GET", "/status", timeout_s=_STATUS_TIMEOUT_S)
        except RemoteError as error:
            raise self._not_roundhouse() if error.status == 404 else error from None
        if not isinstance(status.get("models"), dict):
            raise self._not_roundhouse()
        return status

    def is_ready(self) -> bool:
        try:
            return bool(self.request("GET", "/ready", timeout_s=_STATUS_TIMEOUT_S))
        except RemoteError as error:
            if error.status != 503:
                raise
            return False

    def request(self, method: str, path: str, **options: Any) -> dict[str, Any]:
        """Call a route, and return its JSON. `options` are those of `stream`."""
        with self.stream(method, path, **options) as response, suppress(ValueError):
            if isinstance(reply := json.loads(response.read()), dict):
                return reply
        raise self._not_roundhouse()

    def download(self, path: str, out: Path, **query: str) -> int:
        """Save a reply as the file `out` once all of it has arrived, and return its number of lines."""
        is_special = out.exists() and (out.is_symlink() or not out.is_file())  # such as /dev/stdout
        lines, partial = 0, out if is_special else out.with_name(f".{out.name}.partial")
        try:
            with partial.open("wb") as file, self.stream("GET", path, params=query) as response:
                for chunk in response.iter_bytes():
                    file.write(chunk)
                    lines += chunk.count(b"\n")
            if not is_special:
                partial.replace(out)
        except OSError as error:
            raise LoadError(f"Cannot write {out}: {error.strerror}.") from None
        finally:
            if not is_special:
                with suppress(OSError):
                    partial.unlink()
        return lines

    @contextmanager
    def stream(
        self, method: str, path: str, timeout_s: float | None = _READ_TIMEOUT_S, **options: Any
    ) -> Iterator[httpx2.Response]:
        """Call a route, and yield its response with the body still unread. `options` are those of httpx."""
        timeout = httpx2.Timeout(timeout_s, connect=_CONNECT_TIMEOUT_S)
        try:
            with self.http.stream(method, self.url + path, timeout=timeout, **options) as response:
                if response.is_error:
                    raise self._refusal(response)
                yield response
        except httpx2.TimeoutException:
            message = f"{self.url} did not answer in time. Check --url, and the server's own output."
            raise RemoteError(message, code=TIMED_OUT) from None
        except httpx2.HTTPError as error:
            cause = str(error).rpartition("] ")[2].rstrip(".") or "no connection"  # without "[Errno 111]"
            if not isinstance(error, httpx2.ConnectError):
                raise RemoteError(f"The connection to {self.url} broke off ({cause}).") from None
            raise RemoteError(
                f"No server answers at {self.url} ({cause}). "
                "Start one with `roundhouse serve`, or give its address with --url."
            ) from None

    def _refusal(self, response: httpx2.Response) -> RemoteError:
        status, error = response.status_code, {}
        with suppress(LookupError, TypeError, ValueError):  # a proxy or another program may have answered
            error = dict(json.loads(response.read())["error"])
        match error:
            case {"reason": "admin_key_required"}:
                message = f"This needs the admin key of {self.url}. Set {_ADMIN_KEY} to the server's own."
            case {"reason": "unknown_key"} if self._keys:
                variables = " and ".join(self._keys)
                message = f"{self.url} refused the key in {variables}. Set it to the server's own."
            case {"reason": "unknown_key"}:
                message = f"{self.url} needs a key. Set {_API_KEY} to the server's own."
            case {"message": str(text)}:
                message = " ".join(text.split())
            case _:
                message = f"{self.url} answered {status}. Check --url, and the server's own output."
        return RemoteError(message, None, status, str(error.get("code")), response.headers.get("Retry-After"))

    def _not_roundhouse(self) -> RemoteError:
        return RemoteError(f"{self.url} answers, but not as Roundhouse does. Check --url.")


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
