"""The ways in which models write tool calls, as data that both the grammar and the parser are built from.

Most formats are derived from a chat template by `format_detection`. This module has those that need a name:
for the `tool_format` key, and for templates that describe tools but cannot write a call.
"""

import json
import re
from dataclasses import dataclass
from typing import Any

WHITESPACE = r"[ \n]{0,2}"  # bounded, or a model under a grammar could write white space for ever
SAME_NAME = "(?P=name)"  # stands for the tool's name where a format repeats it


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def loose_pattern(text: str) -> str:
    """Return a pattern for `text` in which all white space is optional."""
    parts = re.split(r"(\s+)", text)
    return "".join(rf"[ \n]{{0,{max(2, len(p))}}}" if p.isspace() else re.escape(p) for p in parts)


@dataclass(frozen=True)
class ValueSyntax:
    """How values are written, where that is not JSON."""

    quote: str | None = None  # the quote of unescaped strings, with bare keys; None means Python's syntax


@dataclass(frozen=True)
class ArgumentFormat:
    """The patterns around each argument, for a format that does not write them as one JSON object.

    An argument has its key, and then one of `raw_strings` or `before_value`, a value and `after_value`.
    """

    before_first_key: str
    before_next_key: str
    before_value: str
    after_value: str
    raw_strings: tuple[tuple[str, str], ...]  # a pattern before and a text after a string without escapes
    syntax: ValueSyntax | None = None  # None: JSON

    @property
    def marks_strings(self) -> bool:
        """Whether the text tells a string from another value. If not, only the tool's schema can."""
        return not self.raw_strings or self.raw_strings[-1][0] != self.before_value


@dataclass(frozen=True)
class ToolCallFormat:
    """The patterns that surround tool calls, in the syntax that Python's and llguidance's regexes share.

    An output has `start`, `first`, one or more calls with `separator` between them, and `end`. A call has
    `before_name`, the tool's name, `after_name` and the arguments.
    """

    start: str  # once it is written, a call must follow; empty if only a tool's name can show that
    first: str
    after_name: str
    separator: str | None  # None: there is only one call in a turn
    end: str
    before_name: str = ""
    arguments: ArgumentFormat | None = None  # None: a JSON object
    anchored: bool = False  # `start` could be ordinary text, so it counts only where the content begins
    indented: bool = False  # whether JSON has new lines and indentation


NAME_KEY, ARGUMENTS_KEY = loose_pattern(' {"name": "'), loose_pattern('", "arguments": ')


def json_calls(start: str, end: str) -> ToolCallFormat:
    """Return the format in which each call is a JSON object between `start` and `end`."""
    close = loose_pattern("} ") + end
    return ToolCallFormat(start, "", ARGUMENTS_KEY, close + WHITESPACE + start, close, NAME_KEY)


def json_list(start: str, end: str) -> ToolCallFormat:
    """Return the format in which the calls are one JSON list, between `start` and `end`."""
    close = "(" + loose_pattern(', "id": "') + r'[\w-]{1,64}")?\}'
    return ToolCallFormat(start, "", ARGUMENTS_KEY, close + ",", close + end, NAME_KEY)


_LLAMA3_START = rf"""\{{({loose_pattern('"type": "function", ')})?{loose_pattern('"name": "')}"""
_CHANNEL = r"<\|channel\|>commentary"

HERMES = json_calls("<tool_call>", "</tool_call>")
MISTRAL_LIST = json_list(loose_pattern("[TOOL_CALLS] ["), r"\]")
MISTRAL = ToolCallFormat(
    r"\[TOOL_CALLS\]", "", r"(\[CALL_ID\][a-zA-Z0-9]{9})?\[ARGS\]", r"\[TOOL_CALLS\]", ""
)
LLAMA3 = ToolCallFormat(
    start=rf"(<\|python_tag\|>)?{_LLAMA3_START}",
    first="",
    after_name=loose_pattern('", "parameters": '),
    separator=rf"\}};{WHITESPACE}{_LLAMA3_START}",
    end=r"\}",
    anchored=True,
)
HARMONY = ToolCallFormat(
    start=rf"({_CHANNEL})? to=functions\.",
    first="",
    after_name=rf"({_CHANNEL})? ?(<\|constrain\|> ?)?(json)?<\|message\|>",
    separator=rf"<\|end\|><\|start\|>assistant({_CHANNEL})? to=functions\.",
    end=r"(<\|call\|>)?",
)

# These models also write variants that their templates do not show, so the formats are not derived.
FIXED_FORMATS = {
    "hermes": HERMES,
    "llama3": LLAMA3,
    "mistral": MISTRAL,
    "mistral_list": MISTRAL_LIST,
    "harmony": HARMONY,
}


def _each_call(body: str, separator: str = "") -> str:
    return f"{{% for call in calls %}}{body}{{% if not loop.last %}}{separator}{{% endif %}}{{% endfor %}}"


def _each_argument(body: str, separator: str = "") -> str:
    loop = "{% for key, value in call.arguments.items() %}"
    return f"{loop}{body}{{% if not loop.last %}}{separator}{{% endif %}}{{% endfor %}}"


_NAME, _JSON = "{{ call.name }}", "{{ call.arguments | tojson }}"
_OBJECT = '{"name": "' + _NAME + '", "arguments": ' + _JSON + "}"
_VALUE = "{{ value if value is string else value | tojson }}"
_DSML = "\uff5cDSML\uff5c"
_DEEPSEEK = "<\uff5ctool\u2581{}\uff5c>".format
_GEMMA_VALUE = (
    '{% macro write(value) %}{% if value is string %}<|"|>{{ value }}<|"|>{% elif value is mapping %}'
    '{{ "{" }}{% for key, item in value.items() %}{{ key }}:{{ write(item) }}{{ "," if not loop.last }}'
    "{% endfor %}}{% elif value is sequence %}[{% for item in value %}{{ write(item) }}"
    '{{ "," if not loop.last }}{% endfor %}]{% else %}{{ value | tojson }}{% endif %}{% endmacro %}'
)

# For each named format, a Jinja template that writes `calls`, of which each has a `name` and `arguments`.
CALL_TEMPLATES = {
    "hermes": _each_call(f"<tool_call>\n{_OBJECT}\n</tool_call>", "\n"),
    "llama3": _each_call(_OBJECT.replace('"arguments"', '"parameters"'), "; "),
    "mistral": _each_call(f"[TOOL_CALLS]{_NAME}[ARGS]{_JSON}"),
    "mistral_list": f"[TOOL_CALLS][{_each_call(_OBJECT, ', ')}]",
    "harmony": _each_call(
        f"<|channel|>commentary to=functions.{_NAME} <|constrain|>json<|message|>{_JSON}",
        "<|end|><|start|>assistant",
    ),
    "granite3": f"<|tool_call|>[{_each_call(_OBJECT, ', ')}]",
    "qwen3_coder": _each_call(
        f"<tool_call>\n<function={_NAME}>\n"
        + _each_argument(f"<parameter={{{{ key }}}}>\n{_VALUE}\n</parameter>\n")
        + "</function>\n</tool_call>",
        "\n",
    ),
    "glm": _each_call(
        f"<tool_call>{_NAME}\n"
        + _each_argument(f"<arg_key>{{{{ key }}}}</arg_key>\n<arg_value>{_VALUE}</arg_value>\n")
        + "</tool_call>",
        "\n",
    ),
    "minimax_m2": "<minimax:tool_call>\n"
    + _each_call(
        f'<invoke name="{_NAME}">\n'
        + _each_argument(f'<parameter name="{{{{ key }}}}">{_VALUE}</parameter>\n')
        + "</invoke>\n"
    )
    + "</minimax:tool_call>",
    "deepseek_v3": _DEEPSEEK("calls\u2581begin")
    + _each_call(_DEEPSEEK("call\u2581begin") + _NAME + _DEEPSEEK("sep") + _JSON + _DEEPSEEK("call\u2581end"))
    + _DEEPSEEK("calls\u2581end"),
    "deepseek_dsml": f"<{_DSML}function_calls>\n"
    + _each_call(
        f'<{_DSML}invoke name="{_NAME}">\n'
        + _each_argument(
            f'<{_DSML}parameter name="{{{{ key }}}}" string="{{{{ (value is string) | tojson }}}}">'
            f"{_VALUE}</{_DSML}parameter>\n"
        )
        + f"</{_DSML}invoke>\n"
    )
    + f"</{_DSML}function_calls>",
    "kimi_k2": "<|tool_calls_section_begin|>"
    + _each_call(
        f"<|tool_call_begin|>functions.{_NAME}:{{{{ loop.index0 }}}}"
        f"<|tool_call_argument_begin|>{_JSON}<|tool_call_end|>"
    )
    + "<|tool_calls_section_end|>",
    "gemma4": _GEMMA_VALUE
    + _each_call(f"<|tool_call>call:{_NAME}{{{{ write(call.arguments) }}}}<tool_call|>"),
    "lfm2": "<|tool_call_start|>["
    + _each_call(f"{_NAME}({_each_argument('{{ key }}={{ value | tojson }}', ', ')})", ", ")
    + "]<|tool_call_end|>",
}

# A template that describes tools but writes no calls has the format of the first keyword that it contains.
FORMAT_BY_KEYWORD = {
    "[ARGS]": "mistral",
    "[TOOL_CALLS]": "mistral_list",
    "ipython": "llama3",
    "<|tool_calls_section_begin|>": "kimi_k2",
    "<|tool_call|>": "granite3",
    "List of tools: ": "lfm2",
    "<tool_call>": "hermes",
}
