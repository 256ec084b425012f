"""Runs a benchmark. `python -m benchmarks NAME --help` describes it, and lists its options."""

import argparse
import sys
from importlib import import_module

# Each module has `main(parser)`. Only the chosen one is imported, as `gpu` must run without Ray.
MODULES = {
    "compare": "compare",
    "encoders": "encoders",
    "versus-peft": "versus_peft",
    "startup": "startup",
    "isolation": "isolation",
    "teams": "teams",
    "cluster": "cluster",
    "hosts": "hosts.scenario",
    "roofline": "roofline",
    "quality": "quality",
    "pipeline": "pipeline",
    "steering": "steering",
    "templates": "templates",
    "router": "router",
    "router-runtimes": "router_runtimes",
    "gpu": "gpu.__main__",
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("name", choices=MODULES, metavar="NAME", help=", ".join(MODULES))
    name = parser.parse_args(sys.argv[1:2]).name
    del sys.argv[1]
    module = import_module(f"benchmarks.{MODULES[name]}")
    module.main(argparse.ArgumentParser(prog=f"{parser.prog} {name}", description=module.__doc__))
