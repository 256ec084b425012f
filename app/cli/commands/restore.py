"""`roundhouse restore`: puts a backup into the `state_dir` of a stopped server."""

import argparse
from pathlib import Path

from app.cli.arguments import absolute_path, add_config
from app.cli.commands.backup import damage_warning, describe
from app.cli.terminal import print_line, print_note
from app.errors import ConfigError


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", type=absolute_path, metavar="FILE", help="written by `roundhouse backup`")
    add_config(parser)
    add("--model", metavar="ID", help="instead of a config, as it is given to `serve`")
    add("--state-dir", type=absolute_path, metavar="FOLDER", help="default: the one that `serve` would use")
    add("--replace", action="store_true", help="if it holds a server's state, move that into a subfolder")
    add("--dry-run", action="store_true", help="only verify FILE")


def run(arguments: argparse.Namespace) -> None:
    """Verify a backup, and restore it for a server that is not running."""
    from app.registry.backups.archive import read_archive
    from app.registry.backups.restoring import restore_backup

    if arguments.dry_run:
        manifest = read_archive(arguments.file)
        print_line(f"Verified {arguments.file}. {describe(manifest)}")
    else:
        folder = arguments.state_dir or _state_dir(arguments.config, arguments.model)
        manifest, num_keys, set_aside = restore_backup(arguments.file, folder, arguments.replace)
        print_line(f"Restored {folder}. {describe(manifest)}")
        if set_aside:
            print_line(f"The state that it held is now in {set_aside}. Delete that once you are sure.")
        if num_keys:
            print_note(f"Teams' keys: {num_keys}. Revoke again any that you have revoked since the backup.")
    if manifest.damaged:
        print_note(f"Warning: {damage_warning(manifest)}")


def _state_dir(config: Path | None, model: str | None) -> Path:
    """Return the folder that `roundhouse serve` would use with the same arguments."""
    from app.cli.config_file import read_config_file
    from app.cli.single_model import single_model_config
    from app.cli.state_dirs import origin_of, settle_folders

    if model is not None and config:
        raise ConfigError(f"Give either {config} or --model, not both.")
    file = read_config_file(config) if model is None else single_model_config(model, None, [], gpu=False)
    settle_folders(file, origin_of(config, model, Path.home()), Path.home())
    first, *others = [str(each.state_dir) for each in file.models.values()]
    if others:
        raise ConfigError(f"Give --state-dir one of this config's folders: {', '.join([first, *others])}.")
    return Path(first)
