"""`roundhouse pull`: fills the caches, so that a config can be served offline."""

import argparse

from app.cli.arguments import add_config


def configure(parser: argparse.ArgumentParser) -> None:
    add_config(parser)


def run(arguments: argparse.Namespace) -> None:
    """Download and compile all that a config needs, for an image or offline use."""
    from huggingface_hub.utils.tqdm import disable_progress_bars

    from app.cli.config_file import read_config_file
    from app.cli.downloads import as_load_error, download
    from app.cli.resources import deployment_requirements
    from app.config import RemoteConfig

    file = read_config_file(arguments.config)
    pulled = []
    for app, config in file.applications:
        for name, model in config.models.items():
            if not isinstance(model, RemoteConfig):
                requirements = deployment_requirements(app, config)[name]
                is_for_gpu = any(requirements.stage_gpus(model).values())  # which this machine may lack
                with as_load_error(name):
                    pulled.append(
                        (name, model, download(model, None if is_for_gpu else requirements), requirements)
                    )

    disable_progress_bars()  # the bars shown while weights load are only noise
    from app.cli.warmup import warm_up  # it imports torch

    for name, model, downloads, requirements in pulled:
        with as_load_error(name):
            warm_up(name, model, downloads, wants_gpu="GPU" in requirements.per_replica)
    print(f"{file.title} can now be served with HF_HUB_OFFLINE=1.")
