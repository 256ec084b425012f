"""What the tests of every protocol ask, and what the scripted backend answers them."""

from pydantic import BaseModel

from app.messages import Delta, Started, ToolCallDelta

QUESTION = {"model": "chat", "messages": [{"role": "user", "content": "Hi"}]}


class Weather(BaseModel):
    city: str


# Reasoning, a text and two calls. Deltas straddle every boundary between them.
CALLING = [
    Started("abc", 5, 2),
    Delta("", [1], reasoning="Two ", reasoning_tokens=1),
    Delta("Let me ", [2, 3], reasoning="cities.", reasoning_tokens=1),
    Delta("look.", [4], calls=(ToolCallDelta(0, "", "Weather"), ToolCallDelta(0, '{"ci'))),
    Delta("", [5], calls=(ToolCallDelta(0, 'ty": "Oslo"}'), ToolCallDelta(1, '{"city": ', "Weather"))),
    Delta("", [6], "tool_calls", calls=(ToolCallDelta(1, '"東京"}'),)),
]
CITIES = [Weather(city="Oslo"), Weather(city="東京")]

STRUCTURED = [
    Started("abc", 5, 2),
    Delta('{"city"', [1, 2], reasoning="Hm.", reasoning_tokens=1),
    Delta(': "Oslo"}', [3], "stop"),
]


def second_turn(ids):
    """What a template must be given once the calls of CALLING, known by `ids`, are answered."""
    calls = [
        {"id": id, "type": "function", "function": {"name": "Weather", "arguments": city.model_dump()}}
        for id, city in zip(ids, CITIES, strict=True)
    ]
    said = {"content": "Let me look.", "reasoning_content": "Two cities.", "tool_calls": calls}
    results = [{"role": "tool", "content": "Rain", "tool_call_id": id} for id in ids]
    return [*QUESTION["messages"], {"role": "assistant", **said}, *results]
