"""A hybrid with experts, an expert cache, drafts and a disk cache, behind the real server."""

import pytest
from transformers import AutoTokenizer

from tests.checkpoints import SMOLLM, save_adapter
from tests.models.families import save_family
from tests.models.parity import expected
from tests.servers import eventually, serve_file, start_server
from tests.text.asking import PROMPT

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::UserWarning:peft", "ignore::RuntimeWarning:peft"),
]


def test_it_writes_transformers_text_and_reports_its_caches(tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM)
    base = save_family(tmp_path / "base", "qwen3.5 with experts", vocab_size=len(tokenizer))
    tokenizer.save_pretrained(base)
    adapter = save_adapter(
        tmp_path / "a", base, target_parameters=["experts.gate_up_proj", "experts.down_proj"]
    )
    model = {"kind": "generator", "source": str(base), "adapters": {"a": str(adapter)}, "kv_cache_gb": 0.01}
    model |= {"expert_cache_gb": 1e-4, "speculation": True, "disk_cache": {"path": str(tmp_path / "kv")}}

    with start_server(serve_file({"hybrid": model})) as server:
        for name, folder, cached in [("hybrid", None, 0), ("a", adapter, 0), ("a", adapter, 64)]:
            body = {
                "model": name,
                "prompt": PROMPT,
                "max_tokens": 12,
                "temperature": 0,
                "return_token_ids": True,
            }
            reply = server.http.post("/v1/completions", json=body).json()
            tokens = reply["choices"][0]["token_ids"]
            assert tokens == expected(base, folder, PROMPT + tokens[:-1])[-12:].argmax(dim=1).tolist()
            assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == cached

        engine = eventually(lambda: (found := server.status("hybrid")["engine"])["expert_hits"] and found)
        assert 0 < engine["expert_hit_rate"] < 1
        assert 0 < engine["expert_bytes"] <= 1e-4 * 2**30
        assert 'roundhouse_expert_misses_total{model="hybrid"}' in server.http.get("/metrics").text
