"""Runs every example on every model, in an order that gives no model an advantage in latency."""

from dataclasses import dataclass, field
from multiprocessing.pool import ThreadPool
from typing import NamedTuple

from tqdm import tqdm

from app.cli.evaluation.client import Answer, ModelClient
from app.cli.evaluation.dataset import ChatExample

MAX_CONSECUTIVE_OUTAGES = 5


class Row(NamedTuple):
    """An example, and each model's answer in the order of the models."""

    example: ChatExample
    answers: list[Answer]


@dataclass
class Run:
    """The rows that every model has finished, in the file's order. The first model is the baseline."""

    models: list[str]
    num_examples: int
    rows: list[Row] = field(default_factory=list)
    stop_reason: str | None = None  # set if the run ended before the last example
    interrupted: bool = False


def run_examples(clients: list[ModelClient], examples: list[ChatExample], concurrency: int = 1) -> Run:
    """Run the examples. After Ctrl-C or a lasting outage, return the rows that are finished."""

    def run_row(index: int) -> Row:
        # The models take turns to go first, so a change in the server's load reaches them all alike.
        order = [(index + turn) % len(clients) for turn in range(len(clients))]
        answers = {model: clients[model].evaluate(examples[index]) for model in order}
        return Row(examples[index], [answers[model] for model in sorted(answers)])

    for client in clients:
        client.warm_up()
    run, outages = Run([client.name for client in clients], len(examples)), 0
    try:
        # This pool's threads are daemons, so Ctrl-C does not wait for the requests that are open.
        with (
            ThreadPool(concurrency) as pool,
            tqdm(total=len(examples), unit="row", leave=False, disable=None) as progress,
        ):
            for row in pool.imap(run_row, range(len(examples))):
                run.rows.append(row)
                progress.update()
                errors = [answer.error or answer.loss_error for answer in row.answers if answer.is_outage]
                outages = outages + 1 if errors else 0
                if outages == MAX_CONSECUTIVE_OUTAGES:
                    run.stop_reason = f"The server failed on {outages} consecutive rows: {errors[0]}"
                    break
    except KeyboardInterrupt:
        run.stop_reason, run.interrupted = "The run was interrupted.", True
    return run
