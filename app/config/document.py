"""A Serve config file as plain YAML, which can be read without Ray."""

import os
from pathlib import Path
from typing import Any

import yaml

from app import defaults
from app.errors import ConfigError

BUILDER = "app.main:build"


def read_document(path: Path | None) -> tuple[dict[str, Any], str]:
    """The content, and what to call it. Without a path, the working folder's file or else the default."""
    if path is None and not os.path.lexists(defaults.CONFIG.name):
        return defaults.anchored(_read_yaml(defaults.CONFIG)), "The default config"
    path = path or Path(defaults.CONFIG.name)
    return _read_yaml(path), str(path)


def invalid(title: str | Path, problems: list[str]) -> ConfigError:
    return ConfigError("\n  ".join([f"{title} is not valid:", *problems]))


class _UniqueKeyLoader(yaml.SafeLoader):
    """PyYAML lets the later of two equal keys win, which would drop a model without a word."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(
                    problem=f"'{key.value}' is given twice", problem_mark=key.start_mark
                )
            seen.add(str(key.value))
        return node


def _read_yaml(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            document = yaml.load(file, _UniqueKeyLoader)
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None
    except (yaml.YAMLError, ValueError) as error:  # the second from a date such as 2024-13-45
        raise invalid(path, [" ".join(str(error).split())]) from None
    if not isinstance(document, dict):
        raise invalid(path, ["it must be a mapping with the key 'applications'"])
    return document
