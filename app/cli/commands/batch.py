"""`roundhouse batch`: runs a file of requests through the Batch API."""

import argparse
import json
import sys
import time
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from app.cli.arguments import add_url, connect
from app.cli.terminal import print_note
from app.errors import ConfigError, LoadError, RemoteError

if TYPE_CHECKING:
    from app.cli.connection import Connection

SOME_FAILED = 3  # an exit code: 1 means that the batch could not be run, and 2 is argparse's
_POLL_S = 1.0
_ENDED = ("completed", "cancelled", "expired", "failed")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, metavar="FILE", help="JSON Lines, as for OpenAI's Batch API")
    add_url(parser)
    parser.add_argument("--out", "-o", type=Path, metavar="FILE", help="default: FILE with .results.jsonl")
    parser.add_argument("--endpoint", metavar="ROUTE", help="default: the `url` of the file's first request")
    parser.add_argument("--window", default="24h", metavar="TIME", help="until it expires; default: 24h")
    parser.add_argument("--resume", metavar="BATCH_ID", help="wait for a batch that was started before")
    parser.add_argument("--cancel", metavar="BATCH_ID", help="stop a batch, and fetch its results so far")
    parser.add_argument("--keep", action="store_true", help="leave the batch's files on the server")


def run(arguments: argparse.Namespace) -> None:
    """Run a file of requests on a server's spare capacity. Exits with 3 if any of them failed."""
    if not (arguments.resume or arguments.cancel or arguments.file.is_file()) or not arguments.file.name:
        raise LoadError(f"There is no file {arguments.file}.")
    out = arguments.out or arguments.file.with_name(f"{arguments.file.stem}.results.jsonl")
    if out.resolve() == arguments.file.resolve() or out.is_dir() or not out.absolute().parent.is_dir():
        raise ConfigError(
            f"The results cannot go to {out}. Give --out another file, in a folder that exists."
        )
    server = connect(arguments)
    path = f"/v1/batches/{quote(arguments.cancel or arguments.resume or _start(server, arguments), safe='')}"
    batch = server.request("POST", f"{path}/cancel") if arguments.cancel else server.request("GET", path)
    try:
        batch = _wait(server, path, batch)
    except KeyboardInterrupt:
        print_note(f"The batch goes on. Add --resume {batch['id']} to wait for it, or --cancel with that id.")
        raise
    beside = arguments.file if out.exists() and not out.is_file() else out  # it may be /dev/stdout
    errors = beside.with_name(f"{beside.stem.removesuffix('.results')}.errors.jsonl")
    _fetch_results(server, batch, out, errors, arguments.keep)
    if batch["errors"]:
        raise LoadError(f"{arguments.file}: {batch['errors']['data'][0]['message']}")
    if batch["request_counts"]["failed"]:
        sys.exit(SOME_FAILED)


def _start(server: "Connection", arguments: argparse.Namespace) -> str:
    from app.cli.uploading import upload

    path = arguments.file
    server.request("GET", "/v1/batches", params={"limit": 1})  # finds a wrong key before the upload
    file = upload(server, "POST", "/v1/files", "file", {path.name: path}, data={"purpose": "batch"})
    body = {"input_file_id": file["id"], "completion_window": arguments.window}
    try:
        batch = server.request(
            "POST", "/v1/batches", json=body | {"endpoint": arguments.endpoint or _endpoint(path)}
        )
    except RemoteError:
        server.request("DELETE", f"/v1/files/{file['id']}")
        raise
    print_note(f"Started {batch['id']}.")
    return str(batch["id"])


def _endpoint(path: Path) -> str:
    """Return the `url` of the first request in the file that has one."""
    with path.open("rb") as file:
        for line in islice(file, 1000):
            with suppress(KeyError, RecursionError, TypeError, ValueError):
                if isinstance(url := json.loads(line)["url"], str):
                    return url
    return "/v1/chat/completions"


def _wait(server: "Connection", path: str, batch: dict[str, Any]) -> dict[str, Any]:
    """Poll until the batch has ended. A batch survives a restart of the server, so polling goes on."""
    from tqdm import tqdm

    was_reachable = True
    with tqdm(unit=" requests", disable=None) as bar:
        while True:
            counts = batch["request_counts"]
            bar.total, bar.desc, bar.postfix = (
                counts["total"],
                batch["status"],
                f"{counts['failed']:,} failed",
            )
            bar.update(counts["completed"] + counts["failed"] - bar.n)
            if batch["status"] in _ENDED:
                return batch
            time.sleep(_POLL_S)
            try:
                batch, was_reachable = server.request("GET", path), True
            except RemoteError as error:
                if error.status < 500:
                    raise
                if was_reachable:
                    print_note("The server does not answer. Waiting for it to come back.")
                was_reachable = False


def _fetch_results(server: "Connection", batch: dict[str, Any], out: Path, errors: Path, keep: bool) -> None:
    for file_id, path, what in (
        (batch["output_file_id"], out, "answered"),
        (batch["error_file_id"], errors, "failed"),
    ):
        if file_id:
            print_note(f"{server.download(f'/v1/files/{file_id}/content', path):,} {what}: {path}")
        elif path.is_file():
            print_note(f"None {what}, so {path} is still that of an earlier run.")
    for file_id in (
        () if keep else filter(None, (batch[f"{key}_file_id"] for key in ("input", "output", "error")))
    ):
        with suppress(RemoteError):  # it may have been deleted already
            server.request("DELETE", f"/v1/files/{file_id}")
