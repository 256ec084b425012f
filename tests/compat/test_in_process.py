"""This checkout against each recorded release, without Ray. `record.py` says how to record one."""

import pytest

from tests.compat import in_process, interface
from tests.compat.recordings import RELEASES, assert_unchanged, differences, read


def test_there_is_a_recorded_release():
    assert RELEASES


def test_python_names_commands_and_flags_are_kept(release, workspace):
    assert_unchanged(read(release, "interface"), interface.describe(workspace))


def test_every_protocol_replies_as_it_did(release, workspace):
    assert_unchanged(read(release, "protocols"), in_process.protocols(workspace))


def test_fingerprints_and_texts_are_the_same(release, workspace):
    assert_unchanged(read(release, "generators"), in_process.generators(workspace))


def test_the_disk_cache_gives_hits(release, workspace):
    replies = in_process.restore_disk_cache(workspace, release)
    assert_unchanged(read(release, "disk_cache"), replies)
    cached = {reply["body"]["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in replies.values()}
    assert cached == {in_process.CACHED_TOKENS}


@pytest.mark.parametrize(
    ("actual", "changed"),
    [
        ({"a": [1, 0.50001], "b": None, "new": 1}, False),
        ({"a": [1, 0.501], "b": None}, True),
        ({"a": [True, 0.5], "b": None}, True),
        ({"a": [1, 0.5, 2], "b": None}, True),
        ({"a": [1, 0.5]}, True),
    ],
)
def test_the_comparison_allows_only_new_fields_and_rounding(actual, changed):
    assert bool(differences({"a": [1, 0.5], "b": None}, actual)) == changed
