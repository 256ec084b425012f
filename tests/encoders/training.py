"""Helpers that train routers through the command, and load them as a replica does."""

import argparse
import json

from app.cli.commands import train_router
from app.config import RouterConfig
from app.encoders.classifier import Classifier
from app.messages import ClassifyRequest, Target


def write(path, rows):
    path.write_text("\n".join(map(json.dumps, rows)))
    return path


def train(examples, source, out, *options):
    files = examples if isinstance(examples, list) else [examples]
    parser = argparse.ArgumentParser()
    train_router.configure(parser)
    train_router.run(parser.parse_args(list(map(str, [*files, "--source", source, "--out", out, *options]))))


def load(folder, **options):
    config = RouterConfig(source=str(folder), **{"runtime": "eager", "buckets": [16]} | options)
    return Classifier("auto", config.model_copy(update={"device": "cpu"}), folder, threads=1)


def probs(router, text, **context):
    return router.classify(ClassifyRequest(Target("auto"), [text], **context)).probs[0]


def decide(router, text, **context):
    return router.info.labels[probs(router, text, **context).argmax()]
