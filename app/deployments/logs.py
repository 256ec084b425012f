"""Sets up a replica's logs, and decides whether it exports traces."""

import logging
from collections.abc import Mapping
from logging.handlers import RotatingFileHandler
from pathlib import Path

from app.deployments.serve_api import logs_folder

_REQUEST_LOG_BYTES, _OLD_REQUEST_LOGS = 64 * 2**20, 3


def filter_serve_log() -> None:
    logging.getLogger("ray.serve").addFilter(_is_kept)


def _is_kept(record: logging.LogRecord) -> bool:
    """Drop Serve's access lines, which ours replace, and "rejecting request" for one that merely waits."""
    if record.funcName == "_record_errors_and_metrics":
        return False
    return "rejecting request" not in str(record.msg)


def write_to_file(logger: logging.Logger, name: str) -> None:
    """Give a logger its own file among Serve's logs, whose lines have no prefix."""
    path = Path(logs_folder(), name)
    logger.addHandler(RotatingFileHandler(path, maxBytes=_REQUEST_LOG_BYTES, backupCount=_OLD_REQUEST_LOGS))
    logger.setLevel(logging.INFO)


def wants_traces(variables: Mapping[str, str]) -> bool:
    """Whether OpenTelemetry's standard variables name the OTLP exporter, or else give it an endpoint."""
    if exporters := variables.get("OTEL_TRACES_EXPORTER", "").strip():
        return "otlp" in exporters.lower()
    return any(variables.get(f"OTEL_EXPORTER_OTLP_{name}") for name in ("ENDPOINT", "TRACES_ENDPOINT"))
