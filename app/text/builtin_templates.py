"""Chat templates for the families whose publishers ship none, by `model_type`."""

# It has the markup of DeepSeek's encoder, but describes tools in our own words. The model matches a result to
# its call by their order. It sees earlier reasoning only in a chat with tools, or since the last question.
_DEEPSEEK_V4 = """
{%- macro tag(name) %}<\uff5cDSML\uff5c{{ name }}>{% endmacro %}
{%- macro end(name) %}</\uff5cDSML\uff5c{{ name }}>{% endmacro %}
{%- macro write(calls) %}
    {{- tag("tool_calls") ~ "\\n" }}
    {%- for call in calls %}
        {{- tag('invoke name="' ~ call.name ~ '"') ~ "\\n" }}
        {%- for key, value in call.arguments.items() %}
            {{- tag('parameter name="' ~ key ~ '" string="' ~ (value is string) | tojson ~ '"') }}
            {{- (value if value is string else value | tojson) ~ end("parameter") }}
            {{- "" if loop.last else "\\n" }}
        {%- endfor %}
        {{- "\\n" ~ end("invoke") ~ "\\n" }}
    {%- endfor %}
    {{- end("tool_calls") }}
{%- endmacro %}

{%- set chat = namespace(turns=[], order=[], start=0, last_question=0) %}
{%- for message in messages if message.role != "system" %}
    {%- if message.role != "tool" %}{% set chat.start = loop.index0 %}{% endif %}
    {%- if message.role == "assistant" %}
        {%- set chat.order = (message.tool_calls or []) | map(attribute="id") | list %}
    {%- else %}
        {%- set chat.last_question = loop.index0 %}
    {%- endif %}
    {%- set id = message.tool_call_id %}
    {%- set place = -1 if message.role != "tool" else chat.order.index(id) if id in chat.order else 0 %}
    {%- set chat.turns = chat.turns + [{"key": [chat.start, place], "message": message}] %}
{%- endfor %}

{{- "<\uff5cbegin\u2581of\u2581sentence\uff5c>" }}
{{- messages | selectattr("role", "eq", "system") | map(attribute="content") | join("\\n\\n") }}
{%- if tools %}
    {{- "\\n\\n## Tools\\n\\nTo call the tools below, end your reply with a block of this form:\\n\\n" }}
    {{- write([{"name": "$TOOL_NAME", "arguments": {"$STRING_NAME": "text", "$OTHER_NAME": [1]}}]) }}
    {{- "\\n\\nWrite a string as it is, and any other value as JSON. Finish any reasoning first." }}
    {{- "\\n\\n### Available Tool Schemas\\n\\n" }}
    {%- for tool in tools %}{{ tool.function | tojson ~ "\\n" }}{% endfor %}
{%- endif %}
{%- for message in chat.turns | sort(attribute="key") | map(attribute="message") %}
    {%- if message.role == "assistant" %}
        {{- "<\uff5cAssistant\uff5c>" }}
        {%- if thinking and (tools or loop.index0 > chat.last_question) %}
            {{- "<think>" ~ (message.reasoning_content or "") }}
        {%- endif %}
        {{- "</think>" ~ (message.content or "") }}
        {%- if message.tool_calls %}
            {{- "\\n\\n" ~ write(message.tool_calls | map(attribute="function")) }}
        {%- endif %}
        {{- "<\uff5cend\u2581of\u2581sentence\uff5c>" }}
    {%- else %}
        {{- "<\uff5cUser\uff5c>" if loop.first or loop.previtem.role == "assistant" else "\\n\\n" }}
        {%- set tags = ["<tool_result>", "</tool_result>"] if message.role == "tool" else ["", ""] %}
        {{- tags[0] + message.content + tags[1] }}
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- "<\uff5cAssistant\uff5c>" ~ ("<think>" if thinking else "</think>") }}
{%- endif %}
"""

BUILTIN_TEMPLATES = {"deepseek_v4": _DEEPSEEK_V4}
