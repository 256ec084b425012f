"""A trainer's routes, over a backend whose generations run until they are told to end."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

from app.messages import Delta, Started
from app.registry import pauses
from app.sources.adapter_files import adapter_digest
from tests.http.conftest import READY
from tests.registry.in_process import MODELS, adapter_files, bearer, serving
from tests.servers import eventually

KEEP = {"mode": "keep", "clear_cache": False}


class Trainer:
    def __init__(self, admin, folder, threads):
        self.admin, self.folder, self.threads = admin, folder, threads
        self.requests, self.may_end = admin.backend.requests, False
        admin.backend.generate = self._generate

    async def _generate(self, request, on_release):
        """Each token is its position, so that a lost or repeated one shows."""
        self.requests.append(request)
        position = sum(len(each.tokens) for each in request.attempt.progress.values())
        yield Started(request.target.fingerprint, 1, 0)
        while not self.may_end:
            yield Delta("a", [position])
            position += 1
            await asyncio.sleep(0.01)
        yield Delta("a", [position], "stop")

    def ask(self, model="chat", **body):
        body |= {"model": model, "prompt": "Hi", "return_token_ids": True}
        return self.threads.submit(self.admin.post, "/v1/completions", json=body)

    def load(self, name, value, **options):
        (folder := self.folder / str(value)).mkdir()
        for file, content in adapter_files(value).items():
            (folder / file).write_bytes(content)
        body = {"lora_name": name, "lora_path": str(folder), **options}
        self.admin.post("/v1/load_lora_adapter", json=body).raise_for_status()
        return adapter_digest(folder)

    def wait_for(self, **fields):
        def has_fields():
            return fields.items() <= self.admin.get("/status").json()["models"]["chat"].items()

        eventually(has_fields, pause=0.01)


@pytest.fixture
def trainer(tmp_path):
    models = MODELS | {"chat": MODELS["chat"] | {"adapter_roots": [str(tmp_path)]}}
    with serving(tmp_path / "state", models=models) as admin, ThreadPoolExecutor(8) as threads:
        yield (trainer := Trainer(admin, tmp_path, threads))
        trainer.may_end = True
        admin.post("/resume")


def test_a_pause_frees_every_slot_for_an_adapter_and_loses_no_token(trainer):
    admin, old = trainer.admin, trainer.load("policy", 1)
    running = [trainer.ask("policy") for _ in range(READY.max_ongoing)]
    eventually(lambda: len(trainer.requests) == len(running), pause=0.01)

    assert admin.post("/pause", params=KEEP).json()["status"] == "paused"
    held = trainer.ask("policy")
    trainer.wait_for(paused=True, running=0, queued=len(running) + 1)
    new = trainer.load("policy", 2, load_inplace=True)
    assert admin.post("/tokenize", json={"model": "chat", "prompt": "Hi"}).is_success
    assert admin.get("/is_paused").json() == {"is_paused": True}
    assert [type(each) for each in trainer.requests[len(running) :]] == [tuple]  # only the tokenizing

    trainer.requests.clear()
    trainer.may_end = True
    assert admin.post("/resume").json()["status"] == "resumed"
    for reply in running:
        tokens = reply.result().json()["choices"][0]["token_ids"]
        assert tokens == list(range(len(tokens))) != [0]
    assert held.result().is_success
    by_weights = sorted((not each.attempt.progress, each.target.adapter.digest) for each in trainer.requests)
    assert by_weights == [(False, old)] * len(running) + [(True, new)]


def test_a_waiting_request_outlives_the_unloading_of_its_policy(trainer):
    admin, digest, trainer.may_end = trainer.admin, trainer.load("v1", 1, system_prompt="Be brief."), True
    admin.post("/pause", params=KEEP)
    body = {"model": "v1", "messages": [{"role": "user", "content": "Hi"}]}
    reply = trainer.threads.submit(admin.post, "/v1/chat/completions", json=body)
    trainer.wait_for(queued=1)
    admin.post("/v1/unload_lora_adapter", json={"lora_name": "v1"}).raise_for_status()
    admin.post("/resume")

    assert reply.result().json()["model"] == "v1"
    [request] = trainer.requests
    assert (request.target.adapter.digest, request.prompt.messages[0]["content"]) == (digest, "Be brief.")
    assert trainer.ask("v1").result().status_code == 404


def test_a_pause_whose_trainer_died_ends_by_itself_with_a_warning(trainer, monkeypatch):
    admin, trainer.may_end = trainer.admin, True
    admin.post("/pause", params=KEEP | {"timeout_s": 3600})
    reply = trainer.ask()
    trainer.wait_for(queued=1)
    later = pauses.time.monotonic() + 3600
    monkeypatch.setattr(pauses, "time", type("Clock", (), {"monotonic": lambda: later}))
    admin.registry.scan()
    admin.portal.call(admin.registry.refresh)

    assert reply.result().is_success
    [warning] = admin.get("/status").json()["warnings"]
    assert "'chat' resumed by itself, because no /resume came within 3600 s" in warning
    assert admin.post("/resume").is_success
    assert admin.get("/status").json()["warnings"] == []


def test_by_default_a_pause_aborts_what_is_running(trainer):
    reply = trainer.ask()
    eventually(lambda: trainer.requests, pause=0.01)
    assert trainer.admin.post("/pause").is_success
    assert (reply.result().status_code, "mode=abort" in reply.result().text) == (503, True)


def test_a_pause_can_wait_for_what_is_running_but_not_for_ever(trainer):
    admin, reply = trainer.admin, trainer.ask()
    eventually(lambda: trainer.requests, pause=0.01)
    assert admin.post("/pause", params={"mode": "wait", "timeout_s": 0.01}).status_code == 409
    trainer.wait_for(paused=False)

    pausing = trainer.threads.submit(admin.post, "/pause", params={"wait_for_inflight_requests": True})
    trainer.wait_for(paused=True, running=1)
    assert not pausing.done()
    trainer.may_end = True
    assert (reply.result().status_code, pausing.result().json()["status"]) == (200, "paused")
    assert len(trainer.requests) == 1


def test_a_reset_of_the_prefix_cache_changes_every_salt_and_keeps_them_apart(trainer):
    trainer.may_end = True
    for _ in range(3):
        for salt in (None, None, "a"):
            trainer.ask(cache_salt=salt).result()
        assert trainer.admin.post("/reset_prefix_cache").json()["success"]
    assert len({request.cache_salt for request in trainer.requests}) == 6


@pytest.mark.parametrize("route", ["/pause", "/resume", "/reset_prefix_cache"])
def test_a_change_needs_the_admin_key_and_a_generator(admin, route):
    assert admin.post(route, headers=bearer("none")).status_code == 401
    assert admin.post(route, params={"model": "embed"}).status_code == 404
    assert admin.post(route, params={"model": "chat"}, auth=("anyone", "admin")).is_success


def test_a_key_learns_nothing_of_a_generator_that_it_may_not_use(admin):
    key = admin.post("/v1/keys", json={"name": "search", "models": ["embed"]}).json()["key"]
    assert admin.get("/server_info").json()["vllm_config"]["model_config"]["model"] == "org/base"
    reply = admin.get("/server_info", headers=bearer(key))
    assert (reply.status_code, "chat" in reply.text) == (404, False)
