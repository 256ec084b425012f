"""Teaches a small model to answer sums with only a number, by TRL's GRPO with rollouts from Roundhouse.

It runs on a CPU. docs/clients.md says how to start its server and give it the key.
"""

import argparse
import random
from typing import Any

from datasets import Dataset
from peft import LoraConfig
from trl import GRPOConfig, GRPOTrainer
from trl.generation import vllm_client, vllm_generation

# TRL demands the vllm package even for a server's client, which does not use it to sync an adapter.
vllm_client.is_vllm_available = vllm_generation.is_vllm_available = lambda **_: True


def sums(count: int) -> Dataset:
    """Return some questions of addition, each as a chat."""
    numbers, system = random.Random(0), {"role": "system", "content": "Be brief."}
    questions = [f"What is {numbers.randint(1, 9)} + {numbers.randint(1, 9)}?" for _ in range(count)]
    return Dataset.from_list([{"prompt": [system, {"role": "user", "content": each}]} for each in questions])


def share_of_digits(completions: list[list[dict[str, str]]], **_: Any) -> list[float]:
    """Reward each answer by the share of its characters that are digits."""
    answers = [completion[0]["content"] for completion in completions]
    return [sum(map(str.isdigit, answer)) / max(len(answer), 1) for answer in answers]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--out", default="build/grpo")
    parser.add_argument("--steps", type=int, default=12)
    arguments = parser.parse_args()
    config = GRPOConfig(
        output_dir=arguments.out,
        use_vllm=True,
        vllm_mode="server",
        vllm_server_base_url=arguments.url,
        max_steps=arguments.steps,
        per_device_train_batch_size=16,
        num_generations=8,
        max_completion_length=12,
        temperature=0.9,
        learning_rate=1e-3,
        model_init_kwargs={"dtype": "float32"},
        bf16=False,
        gradient_checkpointing=False,
        logging_steps=1,
        report_to="none",
    )
    trainer = GRPOTrainer(
        arguments.model,
        reward_funcs=share_of_digits,
        args=config,
        train_dataset=sums(256),
        peft_config=LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM"),
    )
    trainer.train()


if __name__ == "__main__":
    main()
