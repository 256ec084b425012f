"""Runs lm-evaluation-harness on a few questions, through transformers and through a server.

Its arguments are the model, the server's URL and a file for the results.
"""

import json
import sys
from pathlib import Path

import datasets
from lm_eval import evaluator
from lm_eval.models.huggingface import HFLM
from lm_eval.models.openai_completions import LocalCompletionsAPI
from lm_eval.tasks import TaskManager

# After most of these answers the model would end its turn.
QUESTIONS = [
    ("Is ice hotter than steam? Answer with Yes or No only.", ["No", "Yes", "No.", "Yes."]),
    ("Do fish live in water? Answer with Yes or No only.", ["Yes", "No", "Yes.", "No."]),
    ("What is the capital of Peru?", ["The capital of Peru is Lima.", "Lima.", "Quito.", "Oslo"]),
    ("Steps:\n\n1. Mix\n\n2. Bake\n\nWhich step comes first?", ["Mix.", "Bake.", "1", "2"]),
    ("Say thank you in French.", ["Merci.", "Danke schön.", "Thank you.", "谢谢"]),
    ("What is 12 + 30?", ["42", "42.", "12 + 30 = 42", "1230"]),
]


def tasks():
    rows = [
        {"question": question, "choices": choices, "answer": choices[0]} for question, choices in QUESTIONS
    ]
    shared = {
        "custom_dataset": lambda **_: datasets.DatasetDict(test=datasets.Dataset.from_list(rows)),
        "test_split": "test",
        "doc_to_text": "question",
        "doc_to_target": "answer",
    }
    limits = {"until": ["\n\n"], "max_gen_toks": 8, "do_sample": False}
    return [
        shared
        | {
            "task": "choose",
            "output_type": "multiple_choice",
            "doc_to_choice": "choices",
            "metric_list": [{"metric": "acc"}],
        },
        shared
        | {
            "task": "write",
            "output_type": "generate_until",
            "generation_kwargs": limits,
            "metric_list": [{"metric": "exact_match"}],
        },
        shared
        | {
            "task": "read",
            "output_type": "loglikelihood_rolling",
            "metric_list": [{"metric": "bits_per_byte"}],
        },
    ]


def responses(model, as_chat):
    manager = TaskManager(include_defaults=False)  # by default it reads thousands of tasks' files
    result = evaluator.simple_evaluate(
        model, tasks=tasks(), task_manager=manager, apply_chat_template=as_chat, bootstrap_iters=0
    )
    return {
        task: [response for sample in samples for response in sample["filtered_resps"]]
        for task, samples in result["samples"].items()
    }


def main(source, url, out):
    evaluator.add_env_info = lambda results: None  # it would run `pip list` after each evaluation
    models = {
        "transformers": HFLM(source, device="cpu", dtype="float32"),
        "server": LocalCompletionsAPI(f"{url}/v1/completions", model="chat", tokenizer=source),
    }
    results = {
        name: [responses(model, as_chat) for as_chat in (False, True)] for name, model in models.items()
    }
    Path(out).write_text(json.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
