"""Adapters that come and go, in a real generator."""

import asyncio
import shutil
from dataclasses import replace

import pytest
import tokenizers
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from app.errors import InvalidRequest, LoadError, ModelIdentityMismatch
from app.messages import (
    AdapterFiles,
    ChatPrompt,
    SamplingParams,
    Target,
    TextPrompt,
    TokenizeRequest,
)
from app.sources import fetch
from app.sources.adapter_files import adapter_digest
from app.sources.base_identity import identify
from tests.checkpoints import SMOLLM, save_decoder
from tests.text.asking import alone, answer, request, together


def at(folder, ignore_base_mismatch=False, recorded_base=None, **options):
    digest = adapter_digest(folder)
    files = AdapterFiles("base", str(folder), None, digest, False, ignore_base_mismatch, recorded_base)
    return replace(request(**options), target=Target("mine", adapter=files))


def test_a_running_request_keeps_its_weights_and_the_next_has_none_of_its_kv(start, folder, tmp_path):
    generator, mine = start(), shutil.copytree(folder / "a", tmp_path / "mine")
    wanted = [alone(generator, request(name, list(range(200, 300)))).tokens for name in "ab"]
    generator = start(adapters={})

    async def replace_meanwhile():
        old = generator.generate(at(mine, prompt=list(range(200, 300))))
        await anext(old)
        shutil.copytree(folder / "b", mine, dirs_exist_ok=True)
        new = await answer(generator, at(mine, prompt=list(range(200, 300))))
        return [token async for delta in old for token in delta.token_ids], new

    old, new = asyncio.run(replace_meanwhile())
    assert ([old, new.tokens], new.cached) == (wanted, 0)


def test_wrong_files_are_refused_and_the_generator_goes_on(start, folder, tmp_path):
    alone(roomy := start(), request("a", max_tokens=1))
    generator = start(adapter_cache_gb=1.2 * roomy.stats()["adapter_bytes"] / 2**30)  # one at a time
    changed, foreign = (shutil.copytree(folder / "a", tmp_path / name) for name in ("changed", "foreign"))
    stale = at(changed)
    shutil.copytree(folder / "b", changed, dirs_exist_ok=True)
    shutil.copy(folder / "b/adapter_config.json", foreign)
    misrouted = replace(
        stale, target=Target("b", adapter=replace(at(folder / "b").target.adapter, base="other"))
    )

    errors = together(generator, [stale, at(foreign), misrouted])
    assert list(map(type, errors)) == [ModelIdentityMismatch, LoadError, ModelIdentityMismatch]
    assert "shape" in generator.adapter_states()[adapter_digest(foreign)].note

    a, b, a_again = together(generator, [request(name) for name in "aba"])
    assert a.tokens == a_again.tokens != b.tokens
    assert generator.stats()["adapter_evictions"] > 0


def test_an_adapter_is_served_on_a_copy_of_its_base(start, folder, tmp_path):
    generator = start(shutil.copytree(folder / "base", tmp_path / "copy"))
    assert len(alone(generator, request("a")).tokens) == 40
    assert [state.note for state in generator.adapter_states().values()] == [None]


def test_an_adapter_whose_base_cannot_be_told_is_served_with_a_note(start, folder, tmp_path):
    config = shutil.copytree(folder / "a", tmp_path / "mine") / "adapter_config.json"
    config.write_text(config.read_text().replace(str(folder / "base"), "/opt/training/model"))
    generator = start()
    assert len(alone(generator, at(config.parent)).tokens) == 40
    [state] = generator.adapter_states().values()
    assert "was trained on '/opt/training/model'" in state.note


def test_an_adapter_of_another_base_is_refused_also_once_its_weights_are_loaded(start, folder, tmp_path):
    generator = start(save_decoder(tmp_path / "other", seed=5))
    before, original = (identify(str(each), None) for each in (tmp_path / "other", folder / "base"))
    for _ in range(2):
        with pytest.raises(LoadError, match=r"It was trained on .*ignore_base_mismatch"):
            alone(generator, at(folder / "a"))
        with pytest.raises(LoadError, match="It was added when 'base' was"):
            alone(generator, at(folder / "a", ignore_base_mismatch=True, recorded_base=original))
        assert alone(generator, at(folder / "a", ignore_base_mismatch=True, recorded_base=before)).tokens


def test_an_adapters_saved_tokenizer_comes_before_the_bases(start, folder, tmp_path):
    mine, text = shutil.copytree(folder / "a", tmp_path / "mine"), "Steps:\n\n1. Mix"
    saved = tokenizers.Tokenizer.from_file(str(fetch(SMOLLM) / "tokenizer.json"))
    saved.save(str(mine / "tokenizer.json"))  # the base's vocabulary, with other rules for splitting
    generator = start(adapters={"mine": mine, "a": folder / "a"})
    own, plain, base = (
        asyncio.run(generator.call(TokenizeRequest(Target(name), TextPrompt(text))))
        for name in ("mine", "a", "base")
    )
    assert saved.encode(text).ids == own != plain == base


def test_added_tokens_belong_to_their_adapter_alone(start, folder, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(folder / "base")
    tokenizer.add_tokens(["<brand>"])
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(folder / "base")
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    config = LoraConfig(target_modules=["q_proj"], modules_to_save=["embed_tokens", "lm_head"])
    model = get_peft_model(model, config)
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)

    generator, brand = start(), len(tokenizer) - 1
    prompt = ChatPrompt([{"role": "user", "content": "<brand>"}])
    ids = tokenizer.apply_chat_template(prompt.messages, add_generation_prompt=True, return_tensors="pt")
    theirs = model.generate(**ids, max_new_tokens=8, do_sample=False)[0, -8:].tolist()
    forced = at(tmp_path, sampling=SamplingParams(0, logit_bias={brand: 100}), max_tokens=2)
    own, biased, bare = together(generator, [at(tmp_path, prompt=prompt, max_tokens=8), forced, request()])

    assert (own.tokens, biased.text) == (theirs, "<brand><brand>")
    assert bare.tokens == alone(generator, request()).tokens
    assert brand not in asyncio.run(generator.call(TokenizeRequest(Target("base"), TextPrompt("<brand>"))))
    with pytest.raises(InvalidRequest, match=f"token id {brand}"):
        alone(generator, request(prompt=[brand]))
