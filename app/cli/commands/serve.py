"""`roundhouse serve`: runs the server on a local Ray."""

import argparse
from pathlib import Path

from app.cli.arguments import add_config, between
from app.errors import ConfigError


def configure(parser: argparse.ArgumentParser) -> None:
    add_config(parser)
    parser.add_argument("--host", type=_parse_host, help="default: the config's, else 127.0.0.1")
    parser.add_argument("--port", type=between(1, 65535, int), help="default: the config's, else 8000")
    parser.add_argument(
        "--grpc-port", type=between(1, 65535, int), help="also serve gRPC; default: the config's, else off"
    )
    parser.add_argument(
        "--state-dir", metavar="FOLDER", help="default: the config's, else a folder for this config or model"
    )
    parser.add_argument(
        "--allow-anonymous", action="store_true", help="let a server with no key listen beyond loopback"
    )
    add = parser.add_argument_group("without a config").add_argument
    add("--model", metavar="ID", help="a generator: a hub id, a folder or a GGUF file")
    add("--name", help="what clients call it; default: the last part of ID")
    add(
        "--adapter",
        action="append",
        type=_parse_adapter,
        default=[],
        metavar="NAME=PATH",
        help="a LoRA adapter for it: a folder or a hub id. Repeat it for more",
    )


def run(arguments: argparse.Namespace) -> None:
    """Serve a config, or one model, on a local Ray until interrupted."""
    if arguments.model is None and (arguments.adapter or arguments.name is not None):
        raise ConfigError("--adapter and --name need --model. In a config, adapters go under `adapters`.")
    if arguments.model is not None and arguments.config:
        raise ConfigError(f"Give either {arguments.config} or --model, not both.")

    from app.cli.environment import local_ray_environment

    home = Path.home()
    with local_ray_environment():
        _serve(arguments, home)


def _serve(arguments: argparse.Namespace, home: Path) -> None:
    # Ray reads its environment variables on import, so these imports must wait until they are set.
    from app.cli.config_file import read_config_file
    from app.cli.downloads import download_for_startup
    from app.cli.resources import check_resources, local_resources
    from app.cli.server import check_addresses, check_keys, run_server
    from app.cli.single_model import single_model_config
    from app.cli.state_dirs import holding_state_dirs, origin_of, settle_folders

    available = local_resources()
    if arguments.model is None:
        file = read_config_file(arguments.config)
    else:
        file = single_model_config(arguments.model, arguments.name, arguments.adapter, gpu="GPU" in available)
    http = file.serve.http_options
    # Default to loopback, where Ray would listen on every interface.
    http.host = arguments.host or (http.host if "host" in http.model_fields_set else "127.0.0.1")
    http.port = arguments.port or http.port
    for key in ("grpc_port", "state_dir"):
        if (value := getattr(arguments, key)) is not None:
            file.override(key, value)
    for app, _ in file.applications if arguments.allow_anonymous else ():
        file.update_args(app, allow_anonymous=True)
    settle_folders(file, origin_of(arguments.config, arguments.model, home), home)
    check_addresses(file)
    check_keys(file)
    for warning in file.warnings + check_resources(file, available):
        print(warning)
    with holding_state_dirs(file):
        download_for_startup(file)
        check_addresses(file)  # a port may have been taken during a long download
        run_server(file)


def _parse_adapter(text: str) -> tuple[str, str]:
    name, _, source = text.partition("=")
    if not (name and source):
        raise argparse.ArgumentTypeError(f"write NAME=PATH, such as sql=./adapters/sql, not '{text}'")
    return name.strip(), source.strip()


def _parse_host(text: str) -> str:
    return text.strip("[] ")
