"""Steering in a whole generator: its batches, caches, fingerprints, speculation, pipeline and failover."""

import asyncio
import math
import re
import time
from dataclasses import replace

import pytest

from app.engine.speculation import speculator
from app.errors import InvalidRequest, LoadError, ModelIdentityMismatch, ModelUnavailable
from app.gateway import retry
from app.messages import Target
from tests.steering import greedy_tokens, hooked_model, save_directions
from tests.text.asking import KV_TOKEN_BYTES, PROMPT, alone, request, together
from tests.text.test_failover import SEEDED, Flaky, through

MIX = [
    ("base", {}),
    ("base", {"ffn": 2}),
    ("base", {"ffn": -2}),
    ("base", {"heads": 1, "added": 3, "both": 0.5}),
    ("a", {}),
    ("a", {"added": -3}),
]
REQUESTS = [request(model, max_tokens=24, steering=scales) for model, scales in MIX]


@pytest.fixture(scope="module")
def steering(folder):
    return save_directions(folder / "steering", folder / "base")


@pytest.fixture(scope="module")
def expected(folder, steering):
    adapters = {"base": None, "a": folder / "a"}
    models = (hooked_model(folder / "base", steering, scales, adapters[name]) for name, scales in MIX)
    tokens = [greedy_tokens(model, PROMPT, 24) for model in models]
    assert len(set(map(tuple, tokens))) == len(MIX)
    return tokens


def started(generator, asked):
    async def events():
        return [event async for event in generator.generate(replace(asked, max_tokens=1))]

    return asyncio.run(events())[0]


def test_no_request_reads_the_kv_of_other_steering(start, steering, expected):
    generator = start(steering=steering)
    cold, warm = ([alone(generator, each) for each in REQUESTS] for _ in range(2))
    assert [one.tokens for one in cold] == [one.tokens for one in warm] == expected
    assert ({one.cached for one in cold}, {one.cached for one in warm}) == ({0}, {64})
    assert alone(generator, request(steering={"ffn": 0})).cached == 64


def test_a_mixed_batch_with_preemption(start, steering, expected):
    generator = start(steering=steering, kv_cache_gb=256 * KV_TOKEN_BYTES / 2**30, max_batch_tokens=512)
    longer = [replace(each, max_tokens=100) for each in REQUESTS]
    tokens = [one.tokens for one in together(generator, longer)]
    assert generator.stats()["preemptions"] > 0
    assert [each[:24] for each in tokens] == expected
    assert tokens == [one.tokens for one in together(start(steering=steering), longer)]


def test_a_pipeline(start, steering, expected):
    assert [one.tokens for one in together(start(steering=steering, pipeline_stages=2), REQUESTS)] == expected


def test_speculation(start, folder, steering, expected, monkeypatch):
    monkeypatch.setattr(speculator, "VERIFY_COST", -0.8)  # or so large a draft model is never worth it
    generator = start(steering=steering, speculation={"draft_model": str(folder / "base")})
    assert [one.tokens for one in together(generator, REQUESTS)] == expected
    assert 0 < generator.stats()["accepted_tokens"] < generator.stats()["drafted_tokens"]


@pytest.mark.slow
def test_the_disk_cache_follows_a_directions_content(start, folder, steering, tmp_path):
    def cached(config, scales):
        generator = start(steering=config, disk_cache={"path": str(tmp_path / "kv")})
        answer = alone(generator, request(max_tokens=1, steering=scales))
        while generator.stats()["running"] or generator.stats()["disk_blocks_pending"]:
            time.sleep(0.001)
        return answer.cached

    retrained = save_directions(tmp_path, folder / "base", seed=1)
    assert [cached({}, None), cached(steering, None)] == [0, 64]
    assert [cached(each, {"ffn": 1}) for each in (steering, steering, retrained)] == [0, 64, 0]


def test_the_reply_names_the_directions_and_the_fingerprint_stays(start, steering):
    plain, generator = start(), start(steering=steering)
    hashes = generator.info.steering
    for model in ("base", "a"):
        first = started(generator, request(model, steering={"heads": 1, "ffn": 0, "added": -0.25}))
        assert first.fingerprint == started(plain, request(model)).fingerprint
        assert (
            first.steering
            == f"added;hash={hashes['added']};scale=-0.25, heads;hash={hashes['heads']};scale=1.0"
        )
    assert started(generator, request(steering={"ffn": 0})).steering == ""


def test_an_adapters_defaults_are_in_its_fingerprint_and_a_request_overrides_them(
    start, folder, steering, expected, tmp_path
):
    def with_default(scale, directions=steering):
        adapters = {"a": {"source": str(folder / "a"), "steering": {"added": scale}}}
        return start(
            adapters={"a": folder / "a", "twin": folder / "a"}, configured=adapters, steering=directions
        )

    generator = with_default(-3)
    asked = [request("a", max_tokens=24, steering=own) for own in (None, {"ffn": 0}, {"added": 0})]
    assert [one.tokens for one in together(generator, asked)] == [expected[5], expected[5], expected[4]]
    [fingerprint] = {started(generator, each).fingerprint for each in asked}
    plain = started(generator, request("twin"))
    assert (plain.steering, plain.fingerprint) == ("", started(with_default(0), request("a")).fingerprint)

    pinned = replace(request(), target=Target("a", fingerprint))
    assert started(generator, pinned).steering.endswith("scale=-3.0")
    for other in (
        with_default(0),
        with_default(-2),
        with_default(-3, save_directions(tmp_path, folder / "base", 1)),
    ):
        with pytest.raises(ModelIdentityMismatch):
            started(other, pinned)


def test_bad_steering_is_refused(start, steering, tmp_path):
    generator = start(steering=steering)
    for scales, message in [
        ({"fnn": 0}, "no steering direction 'fnn'. Its directions are: added, both, ffn, heads."),
        ({"ffn": math.nan}, "between -1000 and 1000, not nan"),
    ]:
        with pytest.raises(InvalidRequest, match=re.escape(message)):
            alone(generator, request(steering=scales))
    with pytest.raises(InvalidRequest, match="has no `steering`"):
        alone(start(), request(steering={"ffn": 1}))
    (tmp_path / "a.f32").write_bytes(bytes(4 * 3 * 72))
    with pytest.raises(LoadError, match=r"Steering 'tall': .* shape \[3, 72\], but .* \[2, 72\]"):
        start(steering={"tall": str(tmp_path / "a.f32")})


def test_a_stream_resumes_only_with_the_same_directions(start, folder, steering, tmp_path, monkeypatch):
    monkeypatch.setattr(retry, "_RESUME_BACKOFF_S", 0)
    first, same = start(steering=steering), start(steering={"added": steering["added"]})
    retrained, without = start(steering=save_directions(tmp_path, folder / "base", seed=1)), start()
    asked = request("a", sampling=SEEDED, steering={"added": 3})
    wanted = through(Flaky([first], []), asked)
    assert wanted != through(Flaky([retrained], []), asked)
    flaky = Flaky([first, retrained, without, same], [8])
    assert (through(flaky, asked), flaky.calls) == (wanted, 4)
    with pytest.raises(ModelUnavailable, match="no other has the same weights and steering"):
        through(Flaky([first, retrained], [8]), asked)
