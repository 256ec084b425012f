"""The public Python names and their parameters, and the commands and their flags."""

import inspect
import re
import subprocess
import sys
from pathlib import Path
from pkgutil import resolve_name

ROUNDHOUSE = Path(sys.executable).parent / "roundhouse"
CLIENT_METHODS = ("warm_up", "describe", "load_adapter", "unload_adapter", "close", "__enter__", "__exit__")
PUBLIC_NAMES = (
    "app.cli:main",
    "app.cli.environment:local_ray_environment",
    "app.cli.environment:private_home",
    "app.cli.server:deploy",
    "app.client:get_client",
    "app.client:LocalClient",
    *(f"app.client:LocalClient.{method}" for method in CLIENT_METHODS),
    "app.main:build",
    "examples.projected_embedder:build",
    "tests.servers:start_server",
)
# The manual names these, and promises no parameters.
IMPORTABLE = (
    "app.messages:GenerateRequest",
    "benchmarks.cluster",
    "benchmarks.gpu",
    "benchmarks.pipeline",
    "benchmarks.router",
    "benchmarks.router_runtimes",
    "benchmarks.startup",
    "benchmarks.versus_peft",
    "cluster.local:Cluster",
)


def describe(workspace):
    return python_names() | commands(workspace)


def python_names():
    names = {name: _signature(resolve_name(name)) for name in PUBLIC_NAMES}
    names |= {name: bool(resolve_name(name)) for name in IMPORTABLE}
    for name, value in vars(resolve_name("app.errors")).items():
        if inspect.isclass(value) and issubclass(value, Exception):
            bases = {base.__name__: True for base in value.__mro__[1:-2]}
            names[f"app.errors:{name}"] = _signature(value) | {"bases": bases}
    return names


def commands(workspace):
    described = {"roundhouse": _flags(overview := run(workspace, "--help"))}
    for name in re.findall(r"^ {4}([a-z][a-z-]+)", overview, re.MULTILINE):
        described[f"roundhouse {name}"] = _flags(run(workspace, name, "--help"))
    return described


def run(folder, *arguments):
    """The output of a `roundhouse` command, which must succeed."""
    result = subprocess.run([ROUNDHOUSE, *arguments], cwd=folder, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def _flags(help_text):
    """Each flag, and whether it takes a value."""
    options = re.findall(r"^  (-\S.*?)(?:  |$)", help_text, re.MULTILINE)
    return {
        spelling.split()[0]: " " in option.split(", ")[-1]
        for option in options
        for spelling in option.split(", ")
    }


def _signature(function):
    """A parameter may be added, if it is optional and moves no other."""
    parameters, required = {}, []
    for position, (name, parameter) in enumerate(inspect.signature(function).parameters.items()):
        parameters[name] = {"kind": parameter.kind.name}
        if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD:
            parameters[name]["position"] = position
        if isinstance(parameter.default, str | int | float | None):
            parameters[name]["default"] = parameter.default
        elif parameter.default is parameter.empty and not parameter.kind.name.startswith("VAR"):
            required.append(name)
    return {"parameters": parameters, "required": required}
