"""Chat templates in each tool format, written for these tests, and a tokenizer that has their markers."""

from dataclasses import replace

from transformers import AutoTokenizer

from app.messages import Tool
from app.text.chat_template import ChatTemplateConfig
from app.text.tokenizer import Tokenizer
from tests.checkpoints import SMOLLM

WEATHER = Tool(
    "weather",
    "The weather in a city.",
    {
        "type": "object",
        "properties": {"city": {"type": "string", "maxLength": 24}, "days": {"enum": [1, 2, 3]}},
        "required": ["city"],
    },
)
TOOLS = (WEATHER, Tool("weather.now"))


def _template(call, result="{{ m.content }}", check="", opening=""):
    return (
        "{% if tools %}Tools: {{ tools | tojson }}\n{% endif %}{% for m in messages %}"
        + check
        + "<|im_start|>{{ m.role }}\n{% if m.role == 'tool' %}"
        + result
        + "{% else %}{{ m.content }}{% endif %}{% for c in m.tool_calls %}"
        + call
        + "{% endfor %}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n"
        + opening
        + "{% endif %}"
    )


_HERMES_CALL = "<tool_call>{{ c.function | tojson }}</tool_call>"
TEMPLATES = {
    "plain": ChatTemplateConfig(),
    "hermes": ChatTemplateConfig(_template(_HERMES_CALL)),
    "llama3": ChatTemplateConfig(
        _template(
            '{"name": "{{ c.function.name }}", "parameters": {{ c.function.arguments | tojson }}}',
            result="ipython: {{ m.content }}",
            check="{{ raise_exception('one call') if m.tool_calls | length > 1 }}",
        )
    ),
    "mistral_list": ChatTemplateConfig(
        _template(
            "{{ '[TOOL_CALLS][' if loop.first else ', ' }}{{ c.function | tojson }}{{ ']' if loop.last }}"
            "{{ raise_exception('bad id') if c.id | length != 9 }}",
            result="{{ m.tool_call_id }} {{ m.content }}",
        )
    ),
    "mistral": ChatTemplateConfig(
        _template("[TOOL_CALLS]{{ c.function.name }}[ARGS]{{ c.function.arguments | tojson }}")
    ),
    "shipped": ChatTemplateConfig(
        _template("<call to={{ c.function.name }}>{{ c.function.arguments | tojson }}</call>"),
        response_template={
            "start_anchor": "<|im_start|>assistant\n",
            "fields": {
                "thinking": {"open": "<ponder>", "close_pattern": r"\s*</ponder>"},
                "tool_calls": {
                    "open_pattern": r"\s*<call to=(?P<name>[^>]+)>",
                    "close": "</call>",
                    "content": "json",
                    "repeats": True,
                    "transform": {
                        "type": "function",
                        "function": {"name": "{name}", "arguments": "{content}"},
                    },
                },
                "content": {"open": "<say>", "close": "</say>"},
            },
        },
    ),
    "thinker": ChatTemplateConfig(
        _template(_HERMES_CALL, opening="{{ '<think>\n\n</think>\n\n' if enable_thinking is false }}")
    ),
    "opener": ChatTemplateConfig(_template(_HERMES_CALL, opening="<think>\n")),
}


def with_template(tokenizer, config):
    """A tokenizer like another, except for the fields that `config` sets."""
    changes = {name: value for name, value in vars(config).items() if value}
    return Tokenizer(tokenizer.vocabulary, replace(tokenizer.config, **changes), tokenizer.eos_tokens)


def save_tokenizer(folder):
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM)
    tokenizer.add_tokens(["<tool_call>", "</tool_call>", "<think>", "</think>"])  # as Qwen has them
    tokenizer.add_tokens(
        ["[TOOL_CALLS]", "[ARGS]", "<|python_tag|>", "<|channel|>", "<|message|>", '<|"|>'],
        special_tokens=True,
    )
    tokenizer.save_pretrained(folder)
    return len(tokenizer)
