"""`roundhouse pull`."""

import argparse

from app.cli.arguments import add_config


def configure(parser: argparse.ArgumentParser) -> None:
    add_config(parser)


def run(arguments: argparse.Namespace) -> None:
    """Download and compile all that a config needs, for an image or offline use."""
    from huggingface_hub.utils.tqdm import disable_progress_bars

    from app.cli.config_file import read_config_file
    from app.cli.demands import demands
    from app.cli.downloads import blaming, download
    from app.config import RemoteConfig

    file = read_config_file(arguments.config)
    pulled = []
    for app, config in file.ours:
        for name, model in config.models.items():
            if not isinstance(model, RemoteConfig):
                with blaming(name):
                    pulled.append((name, model, download(model), demands(app, config)[name]))

    disable_progress_bars()  # those of loading say nothing
    from app.cli.warmup import rehearse  # it imports torch

    for name, model, fetched, demand in pulled:
        with blaming(name):
            rehearse(name, model, fetched, wants_gpu="GPU" in demand.of_replica)
    print(f"{file.title} can now be served with HF_HUB_OFFLINE=1.")
