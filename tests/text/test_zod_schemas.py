"""Tool schemas as the real zod writes them."""

import pytest

from app.text.chat_template import ChatTemplateConfig
from tests.clients.node import run_node
from tests.text.schemas import check_call

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", ["hermes", "qwen3_coder"])
def test_random_calls_satisfy_zods_schemas_or_say_what_they_ignore(model, name):
    served, schemas = model(ChatTemplateConfig(tool_format=name)), run_node("zod_schemas.mjs")
    outcomes = {key: check_call(served, schema, seed=0) for key, schema in schemas.items()}
    assert sum(outcome == () for outcome in outcomes.values()) > 0.7 * len(outcomes)
