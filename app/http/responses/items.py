"""The items of a response's input. Those of an earlier response's output can be sent back as they are."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from app.http.generation.fields import EncodedObject, Label, Parts, ToolName
from app.http.generation.turns import Call, Turn, joined
from app.http.inputs import Part

STATELESS = "it stores nothing, so send the whole conversation as 'input'"


class TextPart(Part):
    harmless = frozenset({"annotations", "logprobs", "parsed", "prompt_cache_breakpoint"})

    type: Literal["input_text", "output_text", "reasoning_text", "summary_text"]
    text: str


class RefusalPart(Part):
    type: Literal["refusal"]
    text: str = Field(alias="refusal")


class Item(Part):
    harmless = frozenset({"id", "status"})


class Message(Item):
    harmless = Item.harmless | {"phase"}

    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: str | Parts[Annotated[TextPart | RefusalPart, Field(discriminator="type")]]

    def turn(self) -> Turn:
        return Turn(self.role, [joined(self.content)])


class Reasoning(Item):
    unsupported: ClassVar = {"encrypted_content": [""]}

    type: Literal["reasoning"]
    content: Parts[TextPart] = Field(default=[])
    summary: Parts[TextPart] = Field(default=[])

    def turn(self) -> Turn:
        return Turn("assistant", thoughts=[joined(self.content or self.summary)])


class FunctionCall(Item):
    harmless = Item.harmless | {"parsed_arguments", "caller"}

    type: Literal["function_call"]
    call_id: Label
    name: ToolName
    arguments: EncodedObject

    def turn(self) -> Turn:
        return Turn("assistant", calls=[Call(self.call_id, self.name, self.arguments)])


class FunctionCallOutput(Item):
    harmless = Item.harmless | {"caller"}

    type: Literal["function_call_output"]
    call_id: Label
    output: str | Parts[TextPart]
    name: Label | None = None

    def turn(self) -> Turn:
        return Turn("tool", [joined(self.output)], name=self.name, call_id=self.call_id)


def _with_its_type(item: Any) -> Any:
    """A message and a reference may both leave their type out."""
    if not isinstance(item, dict):
        return item
    kind = item.get("type") or ("item_reference" if item.keys() == {"id"} else "message")
    if kind == "item_reference":
        raise ValueError(f"This server cannot look an item up; {STATELESS}")
    return item | {"type": kind}


InputItem = Annotated[
    Message | Reasoning | FunctionCall | FunctionCallOutput,
    Field(discriminator="type"),
    BeforeValidator(_with_its_type),
]
