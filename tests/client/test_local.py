import gc
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pydantic
import pytest
import torch
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from app.client import LocalClient
from app.engine import loading
from app.errors import ConfigError, ModelUnavailable
from tests.checkpoints import save_adapter, save_decoder
from tests.servers import ROOT, eventually
from tests.steering import save_directions

HELLO = [{"role": "user", "content": "Hello"}]
ENDLESS = {"messages": HELLO, "max_tokens": 30000, "extra_body": {"ignore_eos": True}}


def ask(client, **options):
    return client.chat.completions.create(messages=HELLO, temperature=0, max_tokens=8, **options)


def text(reply):
    return reply.choices[0].message.content


def running(client):
    return client.describe()["engine"]["running"]


def engine_threads():
    return [thread for thread in threading.enumerate() if thread.name == "roundhouse"]


@pytest.fixture(scope="module")
def expected(folder):
    tokenizer = AutoTokenizer.from_pretrained(folder / "base")
    prompt = tokenizer.apply_chat_template(HELLO, add_generation_prompt=True, return_tensors="pt")

    def generate(name):
        model = AutoModelForCausalLM.from_pretrained(folder / "base")
        model = model if name == "base" else PeftModel.from_pretrained(model, folder / name)
        tokens = model.generate(**prompt, max_new_tokens=8, do_sample=False)
        decoded = tokenizer.decode(tokens[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True)
        return decoded.rstrip("\ufffd")  # half a character is never sent

    texts = {name: generate(name) for name in ("base", "a", "b")}
    assert len(set(texts.values())) == 3
    return texts


def test_each_name_answers_as_peft_does_in_the_sdks_types_on_one_base(make, expected, monkeypatch):
    loads, load = [], loading.load_decoder
    monkeypatch.setattr(loading, "load_decoder", lambda *args: loads.append(args) or load(*args))
    client = make()
    for name, wanted in expected.items():
        reply, chunks = ask(client, model=name), list(ask(client, model=name, stream=True))
        assert type(reply) is ChatCompletion and {type(chunk) for chunk in chunks} == {ChatCompletionChunk}
        assert (reply.model, text(reply)) == (name, wanted)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == wanted
    assert len(loads) == 1


def test_a_request_without_a_model_gets_the_default_adapter(make, expected):
    assert text(ask(make())) == expected["base"]
    client = make(default_adapter="b")
    assert (text(ask(client, model=None)), text(ask(client, model="base"))) == (
        expected["b"],
        expected["base"],
    )
    assert client.responses.create(input="Hello", temperature=0, max_output_tokens=16).model == "b"


def test_the_sdks_helpers_and_errors_work(make):
    class Verdict(pydantic.BaseModel):
        good: bool

    client = make()
    reply = client.chat.completions.parse(messages=HELLO, response_format=Verdict, temperature=0)
    assert isinstance(reply.choices[0].message.parsed, Verdict)
    assert [model.id for model in client.models.list()] == ["base", "a", "b"]
    with pytest.raises(openai.NotFoundError, match="base, a, b"):
        ask(client, model="c")
    with pytest.raises(openai.BadRequestError, match="top_p"):
        ask(client, top_p=7)


def test_it_loads_on_first_use_or_in_the_background(make, monkeypatch):
    gate, load, threads_set = threading.Event(), loading.load_decoder, []
    monkeypatch.setattr(torch, "set_num_threads", threads_set.append)
    monkeypatch.setattr(loading, "load_decoder", lambda *args: gate.wait() and load(*args))
    client = make(preload=["a"])
    assert (client.describe()["state"], client.describe()["device"], engine_threads()) == (
        "unloaded",
        None,
        [],
    )
    try:
        assert client.warm_up().describe()["state"] == "loading"
        with pytest.raises(openai.APITimeoutError):
            ask(client, timeout=0.01)
    finally:
        gate.set()
    described = client.warm_up(wait=True).describe()
    assert described["ready"] and described["load_seconds"] > 0 and described["load_error"] is None
    assert (described["device"], described["dtype"]) == ("cpu", "float32")
    assert described["engine"]["adapter_loads"] == 1
    assert threads_set == []


def test_a_failed_load_is_told_and_tried_again(make, folder, tmp_path, expected):
    client = make(tmp_path / "late")
    with pytest.raises(openai.InternalServerError, match="There is no folder"):
        ask(client)
    with pytest.raises(ModelUnavailable, match="There is no folder"):
        client.warm_up(wait=True)
    described = client.describe()
    assert (described["state"], described["ready"]) == ("failed", False)
    assert "late" in described["load_error"]
    shutil.copytree(folder / "base", tmp_path / "late")
    assert (text(ask(client)), client.describe()["load_error"]) == (expected["base"], None)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"kv_cache": 2}, "did you mean 'kv_cache_gb'"),
        ({"default_adapter": "c"}, "none of: base, a, b"),
        ({"adapters": {"base": "./x"}}, "used twice"),
        ({"preload": ["c"]}, "`preload`, 'c' is none of"),
        ({"adapters": ["a0"]}, "adapters: Input should be a valid dictionary"),
        ({"adapters": {"a": ""}}, "adapters.a.source"),
    ],
)
def test_a_mistake_in_the_arguments_is_refused_at_once(make, settings, cause):
    with pytest.raises(ConfigError, match=cause):
        make(**settings)


def test_paths_mean_what_they_did_when_it_was_made(make, folder, tmp_path, monkeypatch, expected):
    monkeypatch.chdir(folder)
    client = make("base", adapters={"a": "./a", "path": {"source": "./b"}})
    monkeypatch.chdir(tmp_path)
    assert [text(ask(client, model=name)) for name in ("a", "path")] == [expected["a"], expected["b"]]


def test_threads_share_a_batch_and_get_their_own_answers(make, expected):
    client, names = make(), [*expected] * 30
    with ThreadPoolExecutor(len(names)) as threads:
        replies = threads.map(lambda name: text(ask(client, model=name)), names)
        assert list(replies) == [expected[name] for name in names]
        streams = threads.map(
            lambda name: client.chat.completions.create(model=name, stream=True, **ENDLESS), expected
        )
        streams = list(streams)
    assert running(client) == 3
    for stream in streams:
        stream.close()
    eventually(lambda: running(client) == 0)


def test_a_timeout_ends_the_generation(make):
    client = make().warm_up(wait=True)
    with pytest.raises(openai.APITimeoutError):
        client.chat.completions.create(timeout=0.2, **ENDLESS)
    eventually(lambda: running(client) == 0)


def test_a_training_loop_replaces_its_adapter_in_place(make, folder, tmp_path, expected):
    client, fingerprints = make(adapters={}), set()
    for checkpoint in "aba":
        shutil.copytree(folder / checkpoint, tmp_path, dirs_exist_ok=True)
        fingerprints.add(fingerprint := client.load_adapter("policy", tmp_path))
        reply = ask(client, model="policy")
        assert (text(reply), reply.system_fingerprint) == (expected[checkpoint], fingerprint)
    assert len(fingerprints) == 2

    (tmp_path / "adapter_model.safetensors").write_bytes(b"half")
    with pytest.raises(openai.BadRequestError):
        client.load_adapter("policy", tmp_path)
    assert text(ask(client, model="policy")) == expected["a"]
    client.unload_adapter("policy")
    with pytest.raises(openai.NotFoundError):
        ask(client, model="policy")


def test_an_evicted_adapter_never_comes_back_as_what_was_saved_over_it(make, folder, tmp_path, expected):
    shutil.copytree(folder / "a", tmp_path, dirs_exist_ok=True)
    size = make(preload=["a"]).warm_up(wait=True).describe()["engine"]["adapter_bytes"]
    client = make(adapters={"given": tmp_path}, adapter_cache_gb=1.5 * size / 2**30)
    client.load_adapter("reference", tmp_path)
    shutil.copytree(folder / "b", tmp_path, dirs_exist_ok=True)
    for _ in range(4):
        client.load_adapter("policy", tmp_path)

    assert client.describe()["engine"]["adapter_evictions"] == 1
    with pytest.raises(openai.NotFoundError, match="now holds the files"):
        ask(client, model="given")
    assert [text(ask(client, model=name)) for name in ("reference", "policy")] == [expected[n] for n in "ab"]
    copy = Path(client._engine_thread.loaded.backend.gateway.view.catalog.adapters["policy"].source)
    assert len(list(copy.parents[1].iterdir())) == 3  # those two, and the last one replaced
    client.close()
    assert not copy.exists()


def test_an_adapter_that_cannot_be_served_is_described(make, tmp_path):
    [warning] = make(adapters={"lost": tmp_path / "lost"}).warm_up(wait=True).describe()["warnings"]
    assert warning.startswith("Adapter 'lost': There is no folder")


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["llama", "gemma2"])
def test_torchs_default_type_changes_no_answer(make, tmp_path, architecture):
    base = save_decoder(tmp_path / "base", architecture, sliding_window=64)
    adapters = {"dora": save_adapter(tmp_path / "dora", base, use_dora=True, modules_to_save=["lm_head"])}

    def logprobs(dtype):
        torch.set_default_dtype(dtype)
        try:
            client = make(base, adapters=adapters)
            replies = [ask(client, model=name, logprobs=True) for name in ("base", "dora")]
        finally:
            torch.set_default_dtype(torch.float32)
        return [token.logprob for reply in replies for token in reply.choices[0].logprobs.content]

    usual = logprobs(torch.float32)
    assert logprobs(torch.float64) == logprobs(torch.bfloat16) == usual


def test_transformers_builds_a_model_only_while_the_caller_waits(make, tmp_path):
    """Beside the caller, it would put the caller's new modules on the meta device."""
    base = save_decoder(tmp_path, "gemma2", sliding_window=64)
    client, abandoned = (make(base, adapters={}).warm_up() for _ in range(2))
    eventually(lambda: {each.describe()["state"] for each in (client, abandoned)} == {"downloaded"})
    abandoned.close()
    assert ask(client).model == "base" and client.describe()["ready"]


def test_a_watched_folder_is_followed(make, folder, tmp_path, expected):
    client = make(adapters={}, adapter_dir=tmp_path, default_adapter="policy")
    shutil.copytree(folder / "a", tmp_path / "policy")
    assert text(ask(client)) == expected["a"]
    shutil.copytree(folder / "b", tmp_path / "policy", dirs_exist_ok=True)
    eventually(lambda: text(ask(client)) == expected["b"])


def test_closing_ends_open_requests_and_every_thread(make):
    before = set(threading.enumerate())
    with make() as client:
        stream = client.chat.completions.create(stream=True, **ENDLESS)
    with pytest.raises(Exception, match=r"closed|Connection error"):
        list(stream)
    with pytest.raises(openai.InternalServerError, match="closed"):
        ask(client)
    assert client.describe()["state"] == "closed"
    eventually(lambda: set(threading.enumerate()) <= before, timeout=10)  # the kernels' end with the weights


def test_a_client_lives_as_long_as_any_part_of_it(folder, expected):
    chat = LocalClient(folder / "base").chat
    gc.collect()
    assert text(chat.completions.create(messages=HELLO, temperature=0, max_tokens=8)) == expected["base"]
    del chat
    eventually(lambda: gc.collect() >= 0 and not engine_threads())


SCRIPT = """
import os, sys, threading, psutil
from app.client import LocalClient

client = LocalClient(sys.argv[1])
assert "torch" not in sys.modules
client.warm_up()
assert "AutoTokenizer" in dir(sys.modules["transformers"])  # or the script's own import of it could fail
ask = lambda **more: client.chat.completions.create(messages=[{"role": "user", "content": "Hi"}], **more)
stream = ask(stream=True, max_tokens=4000)
assert "ray" not in sys.modules and not psutil.Process().net_connections()
if not os.fork():
    try:
        ask()
    except Exception as error:
        print(error, flush=True)
    os._exit(0)
os.wait()

def outlive():
    threading.main_thread().join()
    try:
        ask()
    except Exception as error:
        print(error)

threading.Thread(target=outlive).start()
"""


@pytest.mark.slow
def test_a_script_needs_no_ray_and_no_port_and_ends_without_closing(folder):
    command = [sys.executable, "-c", SCRIPT, folder / "base"]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert (run.returncode, run.stderr) == (0, "")
    assert "loaded before a fork" in run.stdout and "Join your threads" in run.stdout


def test_steering_from_a_relative_path_with_an_adapters_default(
    make, folder, expected, tmp_path, monkeypatch
):
    save_directions(tmp_path, folder / "base")
    monkeypatch.chdir(tmp_path)
    adapters = {"a": {"source": folder / "a", "steering": {"added": 5}}}
    client = make(adapters=adapters, steering={"added": "added.gguf"})
    monkeypatch.chdir(folder)
    reply = client.chat.completions.with_raw_response.create(
        model="a", messages=HELLO, temperature=0, max_tokens=8
    )
    assert reply.headers["X-Steering"].endswith(";scale=5.0")
    assert reply.headers["X-Model-Fingerprint"] == client.models.retrieve("a").fingerprint
    assert (
        text(reply.parse())
        != text(ask(client, model="a", extra_body={"steering": {"added": 0}}))
        == expected["a"]
    )
