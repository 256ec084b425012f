"""TRL's clients against a server with keys, two ingress replicas and two replicas of its model."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.clients.python import run_client
from tests.servers import eventually, shipped, start_server

pytestmark = pytest.mark.slow
ADMIN = {"Authorization": "Bearer admin"}


@pytest.fixture(scope="module")
def live(tiny):
    document = shipped("examples/grpo.yaml")
    [application] = document["applications"]
    application["args"]["models"]["base"] |= {"source": tiny[0], "adapter_roots": [str(Path(tiny[0]).parent)]}
    application["args"]["models"]["base"] |= {"arithmetic": "exact", "threads": 1, "kv_cache_gb": 0.1}
    application["args"]["models"]["base"] |= {"max_tokens": 30000}
    application["deployments"][0] |= {"num_replicas": 2, "max_ongoing_requests": 2}
    application["deployments"].append({"name": "ingress", "num_replicas": 2})
    with start_server(document, api_key="api", ROUNDHOUSE_ADMIN_KEY="admin") as server:
        eventually(lambda: server.status("base")["replicas"] == 2, timeout=300)
        eventually(lambda: server.http.get("/status").json()["ingress_replicas"] == 2)
        yield server


@pytest.fixture(scope="module")
def trainers_logprobs(tiny):
    policies = [
        PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(tiny[0], dtype=torch.float32), folder)
        for folder in tiny[1]
    ]

    @torch.no_grad()
    def logprobs(version, tokens, temperature=0.7):
        """The row at each position is of the token after it."""
        return (policies[version - 1](torch.tensor([tokens])).logits[0] / temperature).log_softmax(-1)

    return logprobs


def test_trls_clients_get_the_logprobs_that_the_trainer_computes(live, tiny, trainers_logprobs, tmp_path):
    (netrc := tmp_path / "netrc").write_text("machine 127.0.0.1 login trainer password admin\n")
    results = run_client("trl_rollouts.py", tiny[0], live.url, tmp_path, *tiny[1], NETRC=str(netrc))

    assert results["info"]["model_config"]["logprobs_mode"] == "processed_logprobs"
    for name, n, choices, alternatives in (("generate", 8, 256, 100), ("chat", 1, 1, 1)):
        batch = results[name]
        assert len(batch["completion_ids"]) == choices
        for index, completion in enumerate(batch["completion_ids"]):
            prompt = batch["prompt_ids"][index // n]
            rows = trainers_logprobs(1, prompt + completion)[len(prompt) - 1 : -1]
            returned = batch["logprob_token_ids"][index], batch["logprobs"][index]
            for row, token, ids, logprobs in zip(rows, completion, *returned, strict=True):
                assert token in ids
                assert len(ids) in (alternatives, alternatives + 1)
                torch.testing.assert_close(torch.tensor(logprobs), row[ids], atol=1e-4, rtol=0)

    best = trainers_logprobs(1, [5, 6, 7, 8], temperature=1)[1:3].topk(100).values
    torch.testing.assert_close(torch.tensor(results["teacher"]["logprobs"][0]), best, atol=1e-4, rtol=0)

    assert len(results["async"]) == 2
    for version, sample in enumerate(results["async"], 2):
        tokens, sampled = sample["input_ids"], torch.tensor(sample["completion_mask"][1:]).bool()
        expected = trainers_logprobs(version, tokens)[range(len(tokens) - 1), tokens[1:]]
        assert sampled.any()
        returned = torch.tensor(sample["old_log_probs"][1:])
        torch.testing.assert_close(returned[sampled], expected[sampled], atol=1e-4, rtol=0)


def test_a_pause_holds_every_replica_and_ends_without_its_trainer(live, tiny):
    def stream(index):
        body = {"model": "base", "prompt": [100 + index], "max_tokens": 30000, "ignore_eos": True}
        with live.http.stream("POST", "/v1/completions", json=body | {"stream": True}) as reply:
            for line in reply.iter_lines():
                assert '"error"' not in line
                started.add(index)
                if is_done:
                    break
        return reply.status_code

    def status():
        model = live.status("base")
        return model["paused"], model["running"], model["queued"], model["engine"]["running"]

    started, is_done = set(), False
    with ThreadPoolExecutor(6) as threads:
        try:
            streams = [threads.submit(stream, index) for index in range(6)]
            eventually(lambda: len(started) >= 4)
            keep = {"mode": "keep", "timeout_s": 600}
            assert live.http.post("/pause", params=keep, headers=ADMIN).is_success
            eventually(lambda: all(status() == (True, 0, 6, 0) for _ in range(8)))  # on any ingress replica
            adapter = {"lora_name": "during-pause", "lora_path": tiny[1][0]}
            assert live.http.post("/v1/load_lora_adapter", json=adapter, headers=ADMIN).is_success
        finally:
            is_done = True
            live.http.post("/pause", params=keep | {"timeout_s": 0.1}, headers=ADMIN)
        assert [each.result() for each in streams] == [200] * 6
    eventually(lambda: "resumed by itself" in str(live.http.get("/status").json()["warnings"]))
    [log] = live.folder.glob("ray/session_latest/logs/serve/replica_*_registry_*.log")
    eventually(lambda: "resumed by itself" in log.read_text())


def test_the_tokenizers_info_is_that_of_transformers(live, tiny):
    info, tokenizer = live.http.get("/tokenizer_info").json(), AutoTokenizer.from_pretrained(tiny[0])
    assert info == tokenizer.special_tokens_map | {"chat_template": tokenizer.chat_template}


def test_a_reset_makes_every_replica_miss_its_prefix_cache(live):
    def cached_tokens():
        body = {"model": "base", "prompt": list(range(100, 200)), "max_tokens": 1}
        return live.http.post("/v1/completions", json=body).json()["usage"]["prompt_tokens_details"][
            "cached_tokens"
        ]

    eventually(cached_tokens)
    assert live.http.post("/reset_prefix_cache", headers=ADMIN).json()["success"]
    assert cached_tokens() == 0
