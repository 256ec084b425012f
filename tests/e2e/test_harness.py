"""lm-evaluation-harness against a real server."""

import pytest

from app.sources import fetch
from tests.checkpoints import SMOLLM
from tests.clients.python import run_client
from tests.servers import serve_file, start_server

pytestmark = pytest.mark.slow


def test_its_scores_equal_those_of_its_transformers_backend_with_and_without_a_chat_template(tmp_path):
    chat = {"kind": "generator", "source": SMOLLM, "arithmetic": "exact"}
    with start_server(serve_file({"chat": chat})) as server:
        results = run_client("harness.py", fetch(SMOLLM), server.url, tmp_path)

    for ours, theirs in zip(results["server"], results["transformers"], strict=True):
        (scores, is_greedy), (their_scores, their_greedy) = (
            zip(*each["choose"], strict=True) for each in (ours, theirs)
        )
        assert len(scores) == 24
        assert scores == pytest.approx(their_scores, abs=2e-3)
        assert is_greedy == their_greedy
        assert ours["read"] == pytest.approx(theirs["read"], abs=2e-3)
        assert ours["write"] == theirs["write"]
