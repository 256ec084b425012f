"""Keeps Serve's misleading lines out of a replica's log."""

import logging


def filter_serve_log() -> None:
    logging.getLogger("ray.serve").addFilter(_is_kept)


def _is_kept(record: logging.LogRecord) -> bool:
    """Drop Serve's access lines, which ours replace, and "rejecting request" for one that merely waits."""
    if record.funcName == "_record_errors_and_metrics":
        return False
    return "rejecting request" not in str(record.msg)
