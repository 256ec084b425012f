"""`roundhouse backup`: saves a server's state as one file."""

import argparse
import os
import sys
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING

from app.cli.arguments import absolute_path, add_url, connect
from app.cli.terminal import format_time, print_line, print_note
from app.errors import ConfigError, LoadError

if TYPE_CHECKING:
    from app.registry.backups.archive import BackupManifest

DAMAGED = 3  # an exit code: 1 means that nothing was saved, and 2 is argparse's


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", type=absolute_path, metavar="FILE", help="the tar file to write")
    add_url(parser)
    add(
        "--state-dir",
        type=absolute_path,
        metavar="FOLDER",
        help="read this folder instead of calling the server, which may be running or not",
    )
    add("--replace", action="store_true", help="replace FILE, once the new backup has been verified")


def run(arguments: argparse.Namespace) -> None:
    """Save all that a server has stored, as of one moment, and verify the file."""
    from app.registry.backups.archive import read_archive
    from app.sources.folders import staged, sync

    out = Path(os.path.realpath(arguments.file))
    try:
        _check_destination(out, arguments.replace)
        with staged(out) as staging:  # in a folder that only this user can read
            if arguments.state_dir:
                _read_folder(arguments.state_dir, staging)
            else:
                connect(arguments).download("/v1/backup", staging)
            staging.chmod(0o600)
            sync(staging)
            manifest = read_archive(staging)
            _check_destination(out, arguments.replace)
            if manifest.damaged and out.exists():
                raise LoadError(f"{damage_warning(manifest)} {out} may have them whole, so it was kept.")
        sync(out.parent)
    except OSError as error:
        raise LoadError(f"Cannot write {out}: {error.strerror}.") from None
    print_line(f"Saved and verified {out} ({out.stat().st_size / 2**20:.1f} MiB). {describe(manifest)}")
    if manifest.left_out:
        print_note(f"Left out, as the server does not use them: {_listed(manifest.left_out)}.")
    if manifest.damaged:
        print_note(f"Warning: {damage_warning(manifest)}")
        sys.exit(DAMAGED)


def describe(manifest: "BackupManifest") -> str:
    return (
        f"It has the state of {format_time(manifest.created)}. "
        f"Pushed versions: {len(manifest.versions)}. Uploaded files: {manifest.num_files}."
    )


def damage_warning(manifest: "BackupManifest") -> str:
    return f"These were missing or damaged on the server's disk: {_listed(manifest.damaged)}."


def _listed(names: list[str]) -> str:
    return ", ".join(names[:10]) + (f" and {len(names) - 10:,} more" if names[10:] else "")


def _check_destination(out: Path, may_replace: bool) -> None:
    if out.exists() and not out.is_file():
        raise ConfigError(f"{out} is no regular file. Name a file, such as backup.tar.")
    if out.exists() and not may_replace:
        raise ConfigError(f"{out} exists. Choose another name, or add --replace.")


def _read_folder(folder: Path, out: Path) -> None:
    from app.registry.backups.store import backup_chunks
    from app.registry.database import Database
    from app.registry.state_dir import check_holds_state

    check_holds_state(folder)
    with out.open("wb") as file, closing(backup_chunks(Database(folder))) as chunks:
        file.writelines(chunks)
