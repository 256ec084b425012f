import os

import torch

# Triton reads this as it is imported, which transformers already does.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


def pytest_collection_modifyitems(items):
    """Run the users of the shared server last. It lives to the end, and takes some CPU even when idle."""
    items.sort(key=lambda item: "server" in item.fixturenames and "e2e" in item.path.parts)
