from collections import Counter

from tests.fuzzing import fuzz

MODELS = {
    "generator": ["chat", "sql"],
    "embedder": ["embed"],
    "reranker": ["rank"],
    "router": ["auto", "judge"],
}


def test_no_generated_request_is_a_server_error_and_most_are_served(connect):
    statuses = fuzz(connect("secret").app, {"X-Api-Key": "secret"}, MODELS, examples=12)
    total = sum(statuses.values(), Counter())

    assert all(route[200] for route in statuses.values()), statuses
    assert total[200] > 0.75 * total.total(), statuses
