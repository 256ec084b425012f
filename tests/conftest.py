import gc
import os
import signal
import tempfile
from functools import partialmethod

# The tests run in two processes. OpenMP's idle threads would spin on the core that the other one needs.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

import pytest
import torch
from fastapi.testclient import TestClient

# Triton reads this as it is imported, which transformers already does.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

# A background job ignores SIGINT, and `nohup` SIGHUP. The processes that the tests signal would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)

# No server of a test may use the real user's default `state_dir`. This folder is deleted at exit.
_DATA = tempfile.TemporaryDirectory(prefix="roundhouse-data-")
os.environ["ROUNDHOUSE_DATA"] = _DATA.name

# A server without keys does not answer the client's default host, `testserver`.
TestClient.__init__ = partialmethod(TestClient.__init__, base_url="http://localhost")


def _uses_shared_server(item):
    return "server" in item.fixturenames and "e2e" in item.path.parts


def pytest_configure():
    gc.disable()  # collecting the tests imports millions of objects, and leaves next to no garbage


def pytest_collection_finish():
    """Keep all that has been imported out of later garbage collections, each of which would take seconds."""
    gc.freeze()
    gc.set_threshold(10_000)
    gc.enable()


def pytest_collection_modifyitems(items):
    """Keep each file's tests in one process, and all users of the shared server in one.

    Those run one after another, so that the server is up for no longer than they take.
    """
    items.sort(key=_uses_shared_server)
    for item in items:
        group = "shared server" if _uses_shared_server(item) else item.nodeid.partition("::")[0]
        item.add_marker(pytest.mark.xdist_group(group))
