"""`roundhouse train-adapter`: trains a generator's LoRA adapter on prompts and answers."""

import argparse
import re
import shlex
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from app.cli.arguments import absolute_path, add_columns, add_url, between, connect
from app.cli.commands import adapter
from app.cli.terminal import format_table, print_line, print_note
from app.errors import ConfigError, RoundhouseError

if TYPE_CHECKING:
    from app.training.report import TrainingRecord

RANK, BATCH_SIZE = 16, 8
_OVERFIT = 1.2  # how many times its lowest the last held-out loss may be, without a warning


def configure(parser: argparse.ArgumentParser) -> None:
    add, positive = parser.add_argument, between(1, 10**7, int)
    add(
        "files",
        type=Path,
        nargs="+",
        metavar="FILE",
        help="prompts and answers, as for `eval`; a later file corrects an earlier one",
    )
    add("--source", required=True, metavar="MODEL", help="the base model: a hub id, a folder or a GGUF file")
    add(
        "--out",
        required=True,
        type=Path,
        metavar="FOLDER",
        help="a new folder, or an earlier run's to replace",
    )
    add("--from", dest="start", metavar="ADAPTER", help="an adapter to train further: a folder or a hub id")
    add_columns(parser)
    add("--system", metavar="TEXT", help="a system prompt for the rows that have none; --push sets it too")
    add("--revision", help="of a source on the hub")
    add("--device", choices=["auto", "cpu", "cuda", "mps"], default="auto")

    add = parser.add_argument_group("training").add_argument
    add("--epochs", type=positive, metavar="N", help="default: 3, or enough for 24 steps")
    add("--learning-rate", type=between(1e-9, 1), metavar="RATE", help="default: lower for a wider model")
    add("--batch-size", type=positive, default=BATCH_SIZE, metavar="N", help="default: %(default)s")
    add("--rank", type=between(1, 1024, int), metavar="N", help=f"default: {RANK}")
    add("--layers", type=positive, metavar="N", help="adapt only the last N layers, which is faster")
    add(
        "--max-length",
        type=positive,
        metavar="N",
        help="leave out rows of more tokens (default: the context)",
    )
    add("--seed", type=between(0, 2**32 - 1, int), default=0, metavar="N", help="default: %(default)s")

    add = parser.add_argument_group("scoring").add_mutually_exclusive_group().add_argument
    add(
        "--held-out",
        type=between(0, 90),
        metavar="PERCENT",
        help="of the first file's rows to score on, and not learn (default: 10, at most 200 rows)",
    )
    add("--test", type=Path, metavar="FILE", help="rows to score on instead")

    add = parser.add_argument_group("pushing").add_argument
    add("--push", metavar="NAME", help="upload the result to a running server, as a version of this adapter")
    add("--no-promote", action="store_true", help="leave its current version as it is")
    add("--base-model", metavar="NAME", help="the server's name for the model, if --source does not tell")
    add_url(parser)


def run(arguments: argparse.Namespace) -> None:
    """Train a LoRA adapter on files of prompts and answers."""
    _check_options(arguments)
    if arguments.push:
        _prepare_push(arguments)

    from app.cli.evaluation.dataset import read_dataset
    from app.cli.training_rows import read_rows
    from app.config import GeneratorConfig
    from app.sources import is_local

    columns = {"prompt_column": arguments.prompt_column, "expected_column": arguments.expected_column}
    read = partial(read_dataset, **columns, system=arguments.system)
    rows, held_out = read_rows(arguments.files, arguments.test, arguments.held_out, read)

    from app.training.trainer import AdapterSettings, train_adapter

    source = str(absolute_path(arguments.source)) if is_local(arguments.source) else arguments.source
    base = GeneratorConfig(source=source, revision=arguments.revision, device=arguments.device)
    names = "batch_size", "epochs", "learning_rate", "layers", "max_length", "seed", "start"
    settings = AdapterSettings(arguments.rank or RANK, **{name: getattr(arguments, name) for name in names})
    out = absolute_path(arguments.out).resolve()
    _print_scores(train_adapter(rows, held_out, base, out, settings, print_note), arguments)
    print_line(f"Saved the adapter and its loss plot in {arguments.out}.")
    _push(arguments, out)


def _check_options(arguments: argparse.Namespace) -> None:
    for option, name in {"--source": "source", "--from": "start", "--push": "push"}.items():
        if getattr(arguments, name) == "":
            raise ConfigError(f"{option} is empty.")
    if arguments.start and (arguments.rank or arguments.layers):
        raise ConfigError("The adapter in --from keeps its shape, so --rank and --layers do not apply.")
    if not arguments.push and (arguments.no_promote or arguments.base_model):
        raise ConfigError("--no-promote and --base-model need --push NAME.")


def _prepare_push(arguments: argparse.Namespace) -> None:
    """Find what would refuse the push before a long run, and train with the system prompt that is served."""
    from app.config import NAME_PATTERN, NAME_RULE

    if not re.fullmatch(NAME_PATTERN, arguments.push):
        raise ConfigError(f"'{arguments.push}' cannot be a name. A name has {NAME_RULE}.")
    models = (server := connect(arguments)).status()["models"]
    generators = [name for name, model in models.items() if model["kind"] == "generator"]
    if arguments.push in models:
        raise ConfigError(f"'{arguments.push}' is one of the server's models. Give the adapter another name.")
    if not generators or arguments.base_model not in (None, *generators):
        raise ConfigError(
            f"The adapter needs one of the server's generators: {', '.join(generators) or 'none'}."
        )
    for entry in server.request("GET", "/v1/adapters")["data"]:
        current = [each for each in entry["versions"] if each["version"] == entry["current"]]
        if entry["name"] == arguments.push and arguments.system is None and current:
            arguments.system = current[0].get("system_prompt")
            if arguments.system:
                print_note(f"Rows without a system prompt get that of {arguments.push}, as its requests do.")


def _print_scores(record: "TrainingRecord", arguments: argparse.Namespace) -> None:
    if not record.held_out:
        print_line(
            f"The loss went from {record.losses[0]:.3f} to {record.losses[-1]:.3f}, on the training rows."
        )
        return
    before, *_, after = scores = list(record.held_out.values())
    named = {arguments.start or "base": before, "trained": after}
    rows = [[name, f"{score.exact_match:.1f}%", f"{score.loss:.3f}"] for name, score in named.items()]
    print(format_table([[f"{record.num_held_out} HELD OUT", "EXACT MATCH", "LOSS"], *rows]), end="\n\n")
    if after.loss > before.loss:
        print_note("Warning: training raised the held-out loss. Try a lower --learning-rate, or more rows.")
    elif after.loss > _OVERFIT * min(score.loss for score in scores) + 0.05:
        print_note(
            "Warning: the held-out loss was lower earlier in the run. Try fewer --epochs, or more rows."
        )


def _push(arguments: argparse.Namespace, out: Path) -> None:
    """Run `adapter push` if that is asked for, and otherwise print its command."""
    options = {"--system-prompt": arguments.system, "--base-model": arguments.base_model}
    words = ["push", arguments.push or "NAME", str(out), *["--no-promote"] * arguments.no_promote]
    words += [f"{option}={value}" for option, value in options.items() if value is not None]
    command = f"`roundhouse adapter {shlex.join(words)}`"
    if not arguments.push:
        print_line(f"Serve it with {command}.")
        return
    adapter.configure(parser := argparse.ArgumentParser())
    try:
        adapter.run(parser.parse_args([*words, f"--url={arguments.url}"]))
    except RoundhouseError as error:
        raise ConfigError(f"{error.message} The adapter is saved, so try again with {command}.") from None
