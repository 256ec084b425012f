"""This checkout against the recorded releases, without Ray. `record.py` says how to record one."""

import json
import shutil
from types import SimpleNamespace

import pytest

from app.kernels.cpu.expert_cache import ExpertCache
from tests.compat import in_process
from tests.compat.recordings import HERE, RELEASES, assert_unchanged, differences, fields, read


def test_the_recorded_releases_are_found():
    assert {"86c3b40", "610e037"} <= {release.name for release in RELEASES}


def test_every_request_gets_every_field_that_it_did(workspace):
    assert_unchanged(read(HERE, "fields"), in_process.protocols(workspace))


@pytest.mark.parametrize("arithmetic", ["exact", "fast"])
def test_an_old_disk_cache_opens_and_never_changes_an_answer(workspace, tmp_path, arithmetic):
    old = shutil.copytree(HERE / "86c3b40/disk_cache", tmp_path / "old")
    fresh, first, second = (
        in_process.use_disk_cache(workspace, folder, arithmetic=arithmetic)
        for folder in (tmp_path / "new", old, old)
    )

    def cached(replies):
        return {reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in replies}

    assert_unchanged([reply["choices"] for reply in fresh], [reply["choices"] for reply in first])
    assert arithmetic == "exact" or cached(first) == {0}  # its blocks were computed exactly
    assert cached(second) == {in_process.CACHED_TOKENS}


def test_the_experts_that_were_used_most_are_preloaded(tmp_path):
    class RecordedFile(SimpleNamespace):
        def __len__(self):
            return 4

    usage = shutil.copyfile(HERE / "610e037/expert_usage.json", tmp_path / "expert_usage.json")
    name, uses = next(iter(json.loads(usage.read_text())["uses"].items()))
    sizes = {"record_bytes": 8, "max_parts": 1, "out_features": 1}
    cache = ExpertCache(2 * 8)
    experts = cache.add(RecordedFile(entry=tmp_path / name, read=lambda *_: [], **sizes))
    cache.start()
    assert experts.uses.tolist() == uses
    assert sorted(uses[expert] for expert in experts.entries) == sorted(uses)[2:]
    cache.close()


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


@pytest.mark.parametrize(
    ("actual", "changed"),
    [
        ({"items": [{"type": "text", "text": "b", "new": 1}] * 2, "stop": "x"}, False),
        ({"items": [{"type": "text"}], "stop": None}, True),
        ({"items": [{"type": "text", "text": 1}], "stop": None}, True),
        ({"items": [{"type": "other", "text": "a"}], "stop": None}, True),
        ({"items": [{"type": "text", "text": "a"}]}, True),
    ],
)
def test_texts_may_change_but_no_field_may_go(actual, changed):
    recorded = fields({"items": [{"type": "text", "text": "a"}], "stop": None})
    assert bool(differences(recorded, fields(actual))) == changed
