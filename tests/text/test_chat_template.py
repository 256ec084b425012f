"""No message is lost or refused, whatever the template makes of system and developer messages."""

import re

import pytest

from app.messages import ChatPrompt
from app.text.chat_template import ChatTemplateConfig

TURN = "{{ m.role }}: {{ m.content }}\n"
TEMPLATES = {
    "any role": "{% for m in messages %}" + TURN + "{% endfor %}",
    "only a first system message": "{% for m in messages if m.role != 'system' or m is sameas messages[0] %}"
    + TURN
    + "{% endfor %}",
    "one of the two": "{% for m in messages if m.role not in ('system', 'developer') "
    "or m is sameas messages[0] %}" + TURN + "{% endfor %}",
    "alternating, like Gemma 2": "{% for m in messages %}"
    "{{ raise_exception('alternate') if m.role != loop.cycle('user', 'assistant') }}" + TURN + "{% endfor %}",
    "dropping every system message": "{% for m in messages if m.role != 'system' %}" + TURN + "{% endfor %}",
}


@pytest.mark.parametrize("template", TEMPLATES.values(), ids=TEMPLATES)
@pytest.mark.parametrize(
    "roles",
    ["system user", "system developer user", "developer user assistant system user", "system user user"],
)
def test_every_message_reaches_the_model_in_order(model, template, roles):
    served = model(ChatTemplateConfig(template))
    messages = [{"role": role, "content": f"<{index}>"} for index, role in enumerate(roles.split())]
    prompt = served.decode(served.encode(ChatPrompt(messages)).token_ids)
    assert re.findall(r"<\d>", prompt) == [message["content"] for message in messages]


def test_a_template_that_loses_nothing_gets_the_messages_unchanged(model):
    served = model(ChatTemplateConfig(TEMPLATES["any role"]))
    messages = [{"role": role, "content": "x"} for role in ("system", "system", "user", "system")]
    assert (
        served.decode(served.encode(ChatPrompt(messages)).token_ids)
        == "system: x\nsystem: x\nuser: x\nsystem: x\n"
    )
