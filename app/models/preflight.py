"""Refuses a model on the hub by its config, before its weights are downloaded."""

from app import sources


def check_before_download(source: str, revision: str | None) -> None:
    """Raise a `LoadError` if a generator's source is still to be downloaded, and could not be served."""
    if folder := sources.fetch_config(source, revision):
        from app.models.registry import check_servable  # it imports torch

        check_servable(folder)
