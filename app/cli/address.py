"""Where the server listens."""

import errno
import socket

from ray.serve.schema import HTTPOptionsSchema

from app.errors import ConfigError

_OTHER_PORT = "choose another with --port or `http_options.port`"


def origin(http: HTTPOptionsSchema) -> str:
    """A URL that reaches the server from this machine."""
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(http.host, http.host)
    return f"{'https' if http.ssl_certfile else 'http'}://{_joined(host, http.port)}"


def check_address(http: HTTPOptionsSchema) -> None:
    """Ray would find out later, and retry for ever."""
    family = socket.AF_INET6 if ":" in http.host else socket.AF_INET
    try:
        socket.create_server((http.host, http.port), family=family).close()
    except (OSError, OverflowError, TypeError) as error:
        raise ConfigError(f"Cannot listen on {_joined(http.host, http.port)}: {_explain(error)}.") from None


def _explain(error: Exception) -> str:
    match error:
        case OSError(errno=errno.EADDRINUSE):
            return f"the port is in use. Stop the program that has it, or {_OTHER_PORT}"
        case PermissionError():
            return f"you may not use that port. Ports below 1024 need root, so {_OTHER_PORT}"
        case OverflowError():
            return f"ports end at 65535, so {_OTHER_PORT}"
    return "that is no address of this machine. Give --host or `http_options.host` 127.0.0.1 or 0.0.0.0"


def _joined(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
