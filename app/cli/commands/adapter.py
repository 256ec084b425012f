"""`roundhouse adapter`: pushes adapters to a running server, and manages their versions."""

import argparse
import json
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from app.cli import versions
from app.cli.arguments import Subcommands, between, connect
from app.cli.terminal import print_line, print_warning

if TYPE_CHECKING:
    from app.cli.connection import Connection


def configure(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(kind="adapter", settings=_settings)
    push, promote = versions.configure(commands := Subcommands(parser))
    push.add_argument("--base-model", metavar="NAME", help="the model to adapt, if its files do not tell")
    push.add_argument("--system-prompt", metavar="TEXT", help="default: that of the current version")
    push.add_argument(
        "--max-concurrent-requests", type=between(0, 10**6, int), metavar="N", help="0 for no limit"
    )
    for command in (push, promote):
        command.add_argument(
            "--ignore-base-mismatch",
            action="store_true",
            help="serve it although it was made for another model",
        )
    commands.add("remove", _remove).add_argument("name", metavar="NAME")


def run(arguments: argparse.Namespace) -> None:
    """Push, list, promote, roll back, prune or remove a running server's adapters."""
    arguments.subcommand(arguments)


def _remove(arguments: argparse.Namespace) -> None:
    """Remove an adapter, and delete all its pushed versions."""
    reply = connect(arguments).request("DELETE", f"/v1/adapters/{quote(arguments.name, safe='')}")
    print_line(f"Removed {arguments.name}.")
    print_warning(reply)


def _settings(
    arguments: argparse.Namespace, server: "Connection", files: dict[str, Path], entries: list[dict[str, Any]]
) -> dict[str, Any]:
    """Return the query parameters of a push that apply only to adapters."""
    keys = "base_model", "system_prompt", "max_concurrent_requests", "ignore_base_mismatch"
    settings = {key: getattr(arguments, key) for key in keys}
    if not (arguments.base_model or any(entry["name"] == arguments.name for entry in entries)):
        settings["base_model"] = _trained_on(server, files)
    return {key: value for key, value in settings.items() if value is not None}


def _trained_on(server: "Connection", files: dict[str, Path]) -> str | None:
    """Return the model whose source matches the base model in the adapter's config, if only one does."""
    from app.sources.encoder_adapters import CONFIG, kind_in
    from app.sources.model_names import ModelName

    with suppress(AttributeError, KeyError, OSError, TypeError, ValueError):
        file, key = (
            ("router.json", "source") if "router.json" in files else (CONFIG, "base_model_name_or_path")
        )
        base = json.loads(files[file].read_bytes())[key]
        models, kind = server.status()["models"], kind_in(files[file].parent)
        # Of an embedder and a router on the same model, the embedder shares its passes with its adapters.
        kinds = (
            [("embedder", "reranker"), ("router",)] if kind else [("generator",), ("embedder", "reranker")]
        )
        hosts = (
            {name: each["source"] for name, each in models.items() if each["kind"] in own} for own in kinds
        )
        sources = next(filter(None, hosts), {})
        alike = [name for name, source in sources.items() if Path(source).name == Path(base).name]
        copies = [name for name in sources if ModelName.parse(sources[name]).matches(ModelName.parse(base))]
        [name] = alike or copies
        return str(name)
    return None
