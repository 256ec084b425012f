"""`roundhouse write-checkpoint`: saves a custom module's weights for the `checkpoint` config key."""

import argparse
import json
from pathlib import Path
from typing import Any

from app.errors import ConfigError


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("factory", metavar="FACTORY", help="module:function, as in the config")
    parser.add_argument("--out", type=Path, required=True, metavar="FILE", help="the .pt file to write")
    parser.add_argument(
        "--args", type=_json_object, default={}, metavar="JSON", help="the factory's keyword arguments"
    )
    parser.add_argument("--prefix", metavar="NAME", help="only this submodule, for `checkpoint_prefix`")
    parser.add_argument(
        "--from", dest="checkpoint", metavar="FILE", help="take the weights from this checkpoint"
    )
    parser.add_argument("--int8", action="store_true", help="store matrices as int8, with a scale a row")


def run(arguments: argparse.Namespace) -> None:
    """Build a custom module and write its weights as a checkpoint, optionally in int8."""
    from pydantic import ValidationError

    from app.config import CustomModuleConfig

    try:
        config = CustomModuleConfig(
            source=".",  # this names only the tokenizer, which is not loaded here
            factory=arguments.factory,
            factory_args=arguments.args,
            checkpoint=arguments.checkpoint or None,
            checkpoint_prefix=arguments.prefix if arguments.checkpoint else None,
        )
    except ValidationError:
        raise ConfigError(f"A factory is written module:function, not '{arguments.factory}'.") from None

    from app.encoders.models.custom_module import build_module, submodule  # these import torch
    from app.encoders.models.state_dict import write_state

    module, _ = build_module(config)
    state = submodule(module, arguments.prefix).state_dict()
    if not state:
        raise ConfigError("The module has no weights to write.")
    try:
        arguments.out.parent.mkdir(parents=True, exist_ok=True)
        write_state(state, arguments.out, arguments.int8)
    except OSError as error:
        raise ConfigError(f"Cannot write {arguments.out}: {error.strerror}.") from error
    print(f"Wrote {len(state)} tensors to {arguments.out} ({arguments.out.stat().st_size / 1e6:.2f} MB).")


def _json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"not JSON: {error}") from None
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError('must be a JSON object, such as {"dim": 128}')
    return value
