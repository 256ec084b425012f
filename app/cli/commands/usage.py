"""`roundhouse usage`: shows who used what."""

import argparse
import csv
import json
import sys

from app.cli.arguments import add_url, connect
from app.cli.terminal import format_table

_NAMES = ["day", "key", "model"]
_COUNTS = ["requests", "prompt_tokens", "cached_tokens", "completion_tokens"]


def configure(parser: argparse.ArgumentParser) -> None:
    add_url(parser)
    parser.add_argument("--since", metavar="YYYY-MM-DD", help="the first day, in UTC")
    parser.add_argument("--until", metavar="YYYY-MM-DD", help="the last day")
    parser.add_argument("--key", metavar="NAME")
    parser.add_argument("--model", metavar="NAME")
    formats = parser.add_mutually_exclusive_group()
    formats.add_argument("--json", action="store_true", help="print the rows as JSON")
    formats.add_argument("--csv", action="store_true", help="print the rows as CSV")


def run(arguments: argparse.Namespace) -> None:
    """Show the requests and tokens of each key, model and day. A team's key sees only its own."""
    query = {key: value for key in ("since", "until", "key", "model") if (value := getattr(arguments, key))}
    reply = connect(arguments).request("GET", "/v1/usage", params=query)
    rows = reply["data"]
    if arguments.json:
        print(json.dumps(rows, indent=2))
    elif arguments.csv:  # a name starts with a letter or a digit, so no cell can be a formula
        writer = csv.DictWriter(sys.stdout, _NAMES + _COUNTS, lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
    else:
        total = {"day": "total", "key": "", "model": ""} | {
            key: sum(row[key] for row in rows) for key in _COUNTS
        }
        cells = [
            [str(row[key]) for key in _NAMES] + [f"{row[key]:,}" for key in _COUNTS] for row in [*rows, total]
        ]
        print(format_table([[key.upper().replace("_", " ") for key in _NAMES + _COUNTS], *cells]))
