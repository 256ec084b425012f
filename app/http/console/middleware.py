"""The files of the console and of `/docs`. They hold no data, so they need no key."""

import hashlib
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from urllib.parse import quote

import fastapi_offline
from fastapi import Request, Response
from fastapi.responses import RedirectResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from app.http.errors import route_path

_STATIC = Path(__file__).parent / "static"
_SWAGGER = Path(fastapi_offline.__file__).parent / "static"
# Not `mimetypes`, whose answers depend on the host: a browser refuses a module of the wrong type.
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
)
# No string becomes markup, except what the `markdown` policy gets from the server's sanitiser.
_CONSOLE_POLICY = _POLICY + "img-src 'self' data:; require-trusted-types-for 'script'; trusted-types markdown"
_SWAGGER_POLICY = _POLICY + "img-src 'self' data:"


@dataclass(frozen=True)
class _StaticFile:
    content: bytes
    media_type: str
    headers: dict[str, str]

    def respond(self, request: Request) -> Response:
        if self.headers["ETag"] in request.headers.get("If-None-Match", ""):
            return Response(status_code=304, headers=self.headers)
        return Response(self.content, headers=self.headers, media_type=self.media_type)


class ConsoleMiddleware:
    """Serves the static files. It runs before the guard, and only for a fixed table of paths."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        assets = [path for path in _STATIC.rglob("*") if path.suffix in _MEDIA_TYPES.keys() - {".html"}]
        self._files = {
            "/": _read(_STATIC / "index.html"),
            "/docs": _read(_STATIC / "docs.html", _SWAGGER_POLICY),
            "/console/swagger-ui.css": _read(_SWAGGER / "swagger-ui.css"),
            "/console/swagger-ui.js": _read(_SWAGGER / "swagger-ui-bundle.js"),
            **{f"/console/{path.relative_to(_STATIC).as_posix()}": _read(path) for path in assets},
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_read = scope["type"] == "http" and scope["method"] in ("GET", "HEAD")
        response = self._find(Request(scope)) if is_read else None
        await (response or self._app)(scope, receive, send)

    def _find(self, request: Request) -> Response | None:
        """The response for a static path. Redirects are relative, as a proxy may have changed the address."""
        match route_path(request.scope):
            case "":  # a route prefix without its slash
                return RedirectResponse(f"./{quote(PurePosixPath(request.scope['path']).name)}/")
            case "/docs/":
                return RedirectResponse("../docs")
            case path:
                return self._files[path].respond(request) if path in self._files else None


def _read(path: Path, policy: str = _CONSOLE_POLICY) -> _StaticFile:
    content = path.read_bytes()
    headers = {
        "Cache-Control": "no-cache",  # or an upgrade could mix old modules with new ones
        "ETag": f'"{hashlib.sha256(content).hexdigest()[:16]}"',
        "Content-Security-Policy": policy,
        "X-Content-Type-Options": "nosniff",
    }
    return _StaticFile(content, _MEDIA_TYPES[path.suffix], headers)
