"""The real application, but the ingress's handles to `chat` and `other` are swapped."""

from app import main


def build(args):
    application = main.build(args)
    _, handles, _ = application._bound_deployment.init_args
    handles["chat"], handles["other"] = handles["other"], handles["chat"]
    return application
