"""Many requests computed together, each with an outcome of its own."""

from collections.abc import Callable, Iterable
from itertools import islice
from typing import TypeVar

import numpy as np

from app.encoders.passes import Vectors
from app.errors import ModelFault, RoundhouseError

Request = TypeVar("Request")
Row = TypeVar("Row")
Answer = TypeVar("Answer")


def answer_each(
    requests: list[Request],
    admit: Callable[[Request], list[Row]],
    run: Callable[[list[Row]], Iterable[Vectors]],
    answer: Callable[[Request, list[Row], Vectors], Answer | RoundhouseError],
) -> list[Answer | RoundhouseError]:
    """`run` gets the rows of all requests that were admitted, and gives an output for each."""
    outcomes: dict[int, Answer | RoundhouseError] = {}
    admitted: dict[int, list[Row]] = {}
    for index, request in enumerate(requests):
        try:
            admitted[index] = admit(request)
        except RoundhouseError as error:
            outcomes[index] = error

    if rows := [row for own in admitted.values() for row in own]:
        try:
            outputs = iter(run(rows))
        except ModelFault as fault:  # only the request that caused it is to fail
            if len(requests) == 1:
                return [fault]
            return [answer_each([one], admit, run, answer)[0] for one in requests]
        for index, own in admitted.items():
            outcomes[index] = answer(requests[index], own, np.stack(list(islice(outputs, len(own)))))
    return [outcomes[index] for index in range(len(requests))]
