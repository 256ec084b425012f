"""Samples through TRL's vLLM clients as its trainers do, and publishes one policy after another.

Its arguments are the model, the server's URL, a file for the results, and the folders of the policies.
"""

import json
import queue
import sys
from pathlib import Path

from accelerate import PartialState
from datasets import Dataset
from transformers import AutoTokenizer
from trl import AsyncGRPOConfig
from trl.generation import vllm_client
from trl.generation.async_vllm_client import AsyncVLLMClient
from trl.trainer.async_grpo_trainer import AsyncRolloutWorker

TEMPERATURE = 0.7
CHAT = [{"role": "user", "content": "Hi"}]


def reward(completions, **_):
    return [float(index) for index in range(len(completions))]


def synchronous(url, policy):
    """The calls of GRPOTrainer, and of the trainers that ask a teacher."""
    vllm_client.is_vllm_available = lambda: True  # none of these calls uses that package
    client = vllm_client.VLLMClient(url)
    client.unload_lora_adapter("trl-policy-v1")
    client.load_lora_adapter("trl-policy-v1", policy)
    client.model = "trl-policy-v1"
    client.reset_prefix_cache()
    prompts, options = (
        [[100 + index, 7] for index in range(32)],
        {"temperature": TEMPERATURE, "max_tokens": 2},
    )
    return {
        "info": client.get_server_info(),
        "generate": client.generate(prompts, n=8, logprobs=100, **options),
        "chat": client.chat([CHAT], **options),
        "teacher": client.get_sequence_logprobs([[5, 6, 7, 8]], [2]),
    }


def asynchronous(source, url, policies, folder):
    """AsyncGRPOTrainer's rollout worker, and that trainer's syncs at `max_staleness=0`."""
    PartialState(cpu=True)
    config = AsyncGRPOConfig(
        output_dir=folder,
        vllm_server_base_url=url,
        temperature=TEMPERATURE,
        num_generations=2,
        max_completion_length=8,
        max_concurrent_rollouts=12,
        bf16=False,
        report_to="none",
    )
    worker = AsyncRolloutWorker(
        config,
        model_name="chat",
        lora_name="trl-policy",
        dataset=Dataset.from_list([{"prompt": CHAT}] * 64),
        reward_funcs=[reward],
        processing_class=AutoTokenizer.from_pretrained(source),
        eos_token_ids=[2],
    )
    client, samples = AsyncVLLMClient(url), []
    worker.update_model_version(1)
    worker.start()
    try:
        for version, policy in enumerate(policies, 2):
            next_sample(worker, version - 1)
            client.pause()
            client.load_lora_adapter(f"trl-policy-v{version}", policy)
            client.resume()
            worker.update_model_version(version)
            client.unload_lora_adapter(f"trl-policy-v{version - 1}")
            samples.append(next_sample(worker, version))
    finally:
        worker.stop()
    fields = "input_ids", "completion_mask", "old_log_probs"
    return [{field: getattr(sample, field).tolist() for field in fields} for sample in samples]


def next_sample(worker, version):
    while True:
        worker.check_health(stale_after_s=600)
        try:
            if (sample := worker.rollout_buffer.get(timeout=1)).model_version == version:
                return sample
        except queue.Empty:
            pass


def main(source, url, out, first, *later):
    results = synchronous(url, first)
    results["async"] = asynchronous(source, url.replace("://", "://trainer:api@"), later, Path(out).parent)
    Path(out).write_text(json.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
