"""Images in the engine: what is cached, what is shared, and what else goes on meanwhile."""

import asyncio
import shutil
import threading
from dataclasses import replace
from unittest.mock import Mock

import pytest
from safetensors.torch import load_file, save_file

from app.engine.images import encoder, inputs
from app.engine.model_runner import LocalModelRunner
from app.errors import ContextLengthExceeded, InvalidRequest, LoadError
from app.messages import Attempt, Progress, Target, TokenizeRequest
from app.models.vision.tower import VisionTower
from tests.checkpoints import save_decoder
from tests.images.models import IDS, chat, noise, save_vision_adapter, user
from tests.images.test_vision_families import ONE_IMAGE, TEXT, TWO_IMAGES
from tests.servers import eventually
from tests.text.asking import alone, answer, request, together

BEFORE_IMAGE = 20  # tokens in the Idefics3 model's prompts
TILES = 5  # of a square image, for the Idefics3 model


def about(seed, question="What is it?", model="base", **options):
    return request(model, chat(user(noise(40, 40, seed), question)), **{"max_tokens": 6} | options)


def encoded(engine):
    return engine.stats()["image_tiles_encoded"]


def test_a_second_question_reuses_an_image_and_another_image_shares_nothing(saved, start):
    base, _ = saved("idefics3")
    engine = start(base)
    first, again, other = (alone(engine, each) for each in (about(0), about(0, "Why?"), about(1)))
    assert (other.cached <= BEFORE_IMAGE, encoded(engine)) == (True, 2 * TILES)
    assert again.cached >= 16 * TILES
    fresh = start(base)
    assert [again.tokens, other.tokens] == [
        alone(fresh, each).tokens for each in (about(0, "Why?"), about(1))
    ]
    assert other.tokens != first.tokens


def test_decoding_after_an_image_needs_nothing_that_a_cuda_graph_lacks(saved, start, monkeypatch):
    engine, steps, execute = (
        start(saved("qwen3_vl")[0], speculation=False),
        [],
        LocalModelRunner.execute_model,
    )
    monkeypatch.setattr(
        LocalModelRunner, "execute_model", lambda *args: steps.append(args[1]) or execute(*args)
    )
    alone(engine, about(0))
    prefill, *decodes = steps
    assert prefill.images and len(decodes) == 5
    assert all(step.images is None and step.spans[0].rope_offset < 0 for step in decodes)


def test_the_tokens_of_an_image_without_the_image_share_nothing(saved, start):
    engine = start(saved("idefics3")[0])
    tokens = asyncio.run(engine.call(TokenizeRequest(Target("base"), about(0).prompt)))
    assert (tokens.count(IDS["<image>"]), encoded(engine)) == (16 * TILES, 0)
    alone(engine, request(prompt=tokens, max_tokens=1))
    assert alone(engine, about(0)).cached <= tokens.index(IDS["<image>"]) == BEFORE_IMAGE


def test_features_are_shared_unless_the_tower_or_the_salt_differs(tmp_path, saved, start):
    base, whole = saved("idefics3")
    text_only = save_vision_adapter(tmp_path, base, target_modules=["gate_proj"])
    engine, counts = start(base, {"text": text_only, "whole": whole}), []
    together(engine, [about(0), about(0, "Why?")])
    for each in about(0, model="text"), about(0, model="whole"), about(0, cache_salt="team"):
        alone(engine, each)
        counts.append(encoded(engine))
    assert counts == [TILES, 2 * TILES, 3 * TILES]


def test_caches_that_hold_next_to_nothing_give_the_same_answers(saved, start, monkeypatch):
    base, requests = saved("idefics3")[0], [about(seed) for seed in range(3)]
    expected = [each.tokens for each in together(start(base), requests)]
    monkeypatch.setattr(encoder, "MAX_FEATURE_BYTES", 1)
    monkeypatch.setattr(inputs, "MAX_PIXEL_BYTES", 1)
    engine = start(base)
    assert [each.tokens for each in together(engine, requests)] == expected
    assert engine.stats()["image_cache_bytes"] == 16 * 72 * 4  # one tile's


def test_an_image_is_decoded_once_and_its_pixels_are_not_kept(saved, start, monkeypatch):
    monkeypatch.setattr(inputs, "decode_image", decode := Mock(wraps=inputs.decode_image))
    engine = start(saved("idefics3")[0])
    together(engine, [about(seed) for seed in range(3)])
    alone(engine, about(0, "And what else?"))
    assert (decode.call_count, engine._base_model.image_reader._pixels.size) == (3, 0)


@pytest.mark.parametrize("family", ["idefics3", "gemma4", "qwen3_5"])
def test_the_disk_cache_spares_the_tower_after_a_restart(tmp_path, saved, start, family):
    first, second = (start(saved(family)[0], disk_cache={"path": str(tmp_path)}) for _ in range(2))
    question = "A question that is long enough to fill the image's last block."
    expected = alone(first, about(0, question))
    eventually(lambda: not (first.stats()["running"] or first.stats()["disk_blocks_pending"]), pause=0.01)
    assert (alone(second, about(0, question)).tokens, encoded(second)) == (expected.tokens, 0)
    assert alone(second, about(1, question)).cached <= BEFORE_IMAGE


@pytest.mark.parametrize("family", ["gemma3", "qwen3_vl"])
def test_preemption_speculation_and_failover_give_the_same_text(saved, start, family):
    base, _ = saved(family)
    requests = [request("base", chat(*each), max_tokens=100) for each in (TWO_IMAGES, ONE_IMAGE, TEXT)]
    plain = start(base, speculation=False)
    expected = [alone(plain, each).tokens for each in requests]
    tight = start(base, kv_cache_gb=320 * 384 / 2**30)
    assert [each.tokens for each in together(tight, requests)] == expected
    assert tight.stats()["preemptions"]

    drafting = start(base, speculation={"draft_model": str(base)})
    assert [each.tokens for each in together(drafting, requests)] == expected
    assert drafting.stats()["accepted_tokens"]

    resumed = replace(requests[0], attempt=Attempt(1, {0: Progress(expected[0][:9])}))
    assert alone(start(base), resumed).tokens == expected[0][9:]


def test_text_is_answered_while_the_tower_works_and_a_cancelled_image_stops_it(saved, start, monkeypatch):
    engine, began, go_on, encode = (
        start(saved("idefics3")[0]),
        threading.Event(),
        threading.Event(),
        VisionTower.encode,
    )

    def held(*arguments):
        began.set()
        assert go_on.wait(60)
        return encode(*arguments)

    async def run():
        images = [asyncio.create_task(answer(engine, about(seed))) for seed in range(4)]
        assert await asyncio.to_thread(began.wait, 60)
        assert (await answer(engine, request("base", chat(*TEXT)))).tokens
        for task in images:
            task.cancel()
        await asyncio.wait(images)
        await answer(engine, request("base", chat(*TEXT), max_tokens=1))
        go_on.set()
        await answer(engine, about(9))

    monkeypatch.setattr(VisionTower, "encode", held)
    asyncio.run(run())
    assert encoded(engine) == TILES


def test_the_tower_is_read_for_the_first_image_and_only_from_the_same_files(tmp_path, saved, start):
    base = shutil.copytree(saved("idefics3")[0], tmp_path / "base")
    engine, weights = start(base), base / "model.safetensors"
    save_file({name: each * 2 for name, each in load_file(weights).items()}, tmp_path / "new")
    (tmp_path / "new").replace(weights)
    assert alone(engine, request("base", chat(*TEXT))).tokens
    with pytest.raises(LoadError, match="have changed"):
        alone(engine, about(0))


@pytest.mark.parametrize(
    ("family", "names"), [("idefics3", ["<image>"]), ("gemma3", ["<start_of_image>", "<image_soft_token>"])]
)
def test_the_names_of_image_tokens_in_a_text_stay_text(saved, start, family, names):
    def count(text):
        prompt = chat(user(noise(40, 40), text), user(text, noise(9, 9), role="tool") | {"tool_call_id": "1"})
        tokens = asyncio.run(engine.call(TokenizeRequest(Target("base"), prompt)))
        return [tokens.count(IDS[name]) for name in names]

    engine = start(saved(family)[0])
    assert count("".join(names)) == count("Hi")
    assert all(count("Hi"))


def test_a_chat_that_is_too_long_loses_old_images_or_is_refused(saved, start):
    engine = start(saved("idefics3")[0], context_length=200)
    turns = [user(noise(40, 40), "One"), user("Yes", role="assistant"), user(noise(40, 40, 1), "Two")]
    long = request("base", chat(*turns), max_tokens=4)
    with pytest.raises(ContextLengthExceeded):
        alone(engine, long)
    with pytest.raises(ContextLengthExceeded, match="through an image"):
        alone(engine, replace(long, truncate_prompt_tokens=50))
    assert (
        alone(engine, replace(long, drops_old_turns=True)).tokens
        == alone(engine, about(1, "Two", max_tokens=4)).tokens
    )


def test_a_model_without_a_tower_refuses_images(tmp_path, start):
    engine = start(save_decoder(tmp_path))
    assert engine.info.takes_images is False
    with pytest.raises(InvalidRequest, match="takes text only"):
        alone(engine, about(0))
