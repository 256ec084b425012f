from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.steering import greedy_tokens, hooked_model

HELLO = [{"role": "user", "content": "Hello 世界"}]


def chat(server, model="tiny", **options):
    defaults = {"messages": HELLO, "temperature": 0, "max_completion_tokens": 12}
    return server.openai.chat.completions.create(model=model, **defaults | options)


def test_each_name_answers_with_its_own_weights_in_a_mixed_batch(server, tiny):
    base, adapters = tiny
    tokenizer = AutoTokenizer.from_pretrained(base)
    prompt = tokenizer.apply_chat_template(HELLO, add_generation_prompt=True, return_tensors="pt")
    expected = {}
    for name, adapter in {"tiny": None, "a": adapters[0], "b": adapters[1]}.items():
        model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
        model = PeftModel.from_pretrained(model, adapter) if adapter else model
        output = model.generate(**prompt, max_new_tokens=12, do_sample=False)
        expected[name] = tokenizer.decode(output[0, -12:], skip_special_tokens=True)

    with ThreadPoolExecutor() as pool:
        replies = list(pool.map(lambda name: chat(server, name), expected))

    assert {reply.model: reply.choices[0].message.content for reply in replies} == expected
    assert len(set(expected.values())) == len({reply.system_fingerprint for reply in replies}) == 3


def test_a_stream_has_the_same_text_and_ends_with_the_usage(server):
    whole = chat(server)
    *chunks, last = chat(server, stream=True, stream_options={"include_usage": True})

    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == whole.choices[0].message.content
    assert chunks[0].choices[0].delta.role == "assistant"
    assert chunks[-1].choices[0].finish_reason == whole.choices[0].finish_reason == "length"
    assert last.choices == []
    assert (last.usage.prompt_tokens, last.usage.completion_tokens) == (whole.usage.prompt_tokens, 12)
    assert last.usage.prompt_tokens_details.cached_tokens > 0


def test_a_stop_string_ends_a_text_completion_streamed_or_not(server):
    request = {"model": "a", "prompt": "Once upon", "seed": 7, "max_tokens": 20}
    text = server.openai.completions.create(**request).choices[0].text
    stop = text[20:32]

    [whole] = server.openai.completions.create(**request, stop=stop).choices
    chunks = list(server.openai.completions.create(**request, stop=[stop], stream=True))

    assert whole.text == "".join(chunk.choices[0].text for chunk in chunks) == text[:20]
    assert whole.finish_reason == chunks[-1].choices[0].finish_reason == "stop"


def test_tokens_make_a_round_trip_and_serve_as_a_prompt(server):
    reply = server.http.post("/tokenize", json={"model": "a", "prompt": "Hello 世界"}).json()
    text = server.http.post("/detokenize", json={"model": "a", "tokens": reply["tokens"]}).json()
    templated = server.http.post("/tokenize", json={"model": "a", "messages": HELLO}).json()
    completion = server.openai.completions.create(model="a", prompt=templated["tokens"], max_tokens=1)

    assert text == {"prompt": "Hello 世界"}
    assert (reply["count"], reply["max_model_len"]) == (len(reply["tokens"]), 32768)
    assert templated["count"] == completion.usage.prompt_tokens == chat(server).usage.prompt_tokens


def test_an_over_long_prompt_is_refused_before_the_stream(server):
    with pytest.raises(openai.BadRequestError, match="32768") as caught:
        chat(server, messages=[{"role": "user", "content": "word " * 40000}], stream=True)
    assert caught.value.code == "context_length_exceeded"


def test_a_pinned_fingerprint_is_answered_by_those_weights_or_refused(server):
    fingerprints = server.status("tiny")["adapters"]
    pin = {"X-Model-Fingerprint": fingerprints["a"]}

    assert chat(server, "a", extra_headers=pin).system_fingerprint == fingerprints["a"]
    with pytest.raises(openai.NotFoundError, match=f"{fingerprints['b']}.*{fingerprints['a']}") as caught:
        chat(server, "b", extra_headers=pin, stream=True)
    assert caught.value.code == "model_identity_mismatch"


def test_steered_and_plain_requests_share_a_batch(server, tiny, steering):
    base, adapters = tiny
    tokenizer = AutoTokenizer.from_pretrained(base)
    prompt = tokenizer.apply_chat_template(HELLO, add_generation_prompt=True)["input_ids"]
    mix = [{}, {"added": 3, "both": -1}]

    def steer(scales):
        body = {"model": "a", "messages": HELLO, "temperature": 0, "max_tokens": 12, "steering": scales}
        return server.http.post("/v1/chat/completions", json=body)

    with ThreadPoolExecutor() as pool:
        plain, steered = replies = list(pool.map(steer, mix))
    texts = [reply.json()["choices"][0]["message"]["content"] for reply in replies]
    tokens = [greedy_tokens(hooked_model(base, steering, scales, adapters[0]), prompt, 12) for scales in mix]
    assert texts == tokenizer.batch_decode(tokens, skip_special_tokens=True)
    assert texts[0] != texts[1]
    added, both = (server.status("tiny")["steering"][name] for name in mix[1])
    assert steered.headers["X-Steering"] == f"added;hash={added};scale=3.0, both;hash={both};scale=-1.0"
    assert steered.headers["X-Model-Fingerprint"] == plain.headers["X-Model-Fingerprint"]

    unknown = steer({"addde": 1})
    assert unknown.status_code == 400
    assert "added, both, ffn, heads" in unknown.json()["error"]["message"]
