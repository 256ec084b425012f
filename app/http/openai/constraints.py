"""The ways in which a completion request can constrain its answer: OpenAI's, and two of vLLM's."""

from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import Field

from app.errors import InvalidRequest
from app.http.generation.fields import Bounded, EncodedObject
from app.http.generation.formats import ANY_OBJECT, NamedSchema, PlainFormat
from app.http.inputs import Part, Some
from app.messages import Constraint

Regex = Annotated[str, Field(max_length=2**16)]
Choices = Annotated[Some[str], Field(max_length=4096), Bounded]


class NestedSchemaFormat(Part):
    type: Literal["json_schema"]
    json_schema: NamedSchema

    @property
    def required_schema(self) -> dict[str, object]:
        return self.json_schema.required_schema


class StructuredOutputs(Part):
    json_schema: EncodedObject | None = Field(default=None, alias="json")
    json_object: bool = False
    regex: Regex | None = None
    choice: Choices | None = None


class Constrained(Part):
    response_format: Annotated[PlainFormat | NestedSchemaFormat, Field(discriminator="type")] | None = None
    structured_outputs: StructuredOutputs = StructuredOutputs()
    guided_json: EncodedObject | None = None
    guided_regex: Regex | None = None
    guided_choice: Choices | None = None

    def constraint(self) -> Constraint | None:
        given = [constraint for constraint in self._candidates() if constraint.value is not None]
        if len(given) > 1:
            first, second = given[0].param, given[1].param
            raise InvalidRequest(f"Give one constraint, not both '{first}' and '{second}'.", second)
        return given[0] if given else None

    def _candidates(self) -> Iterator[Constraint]:
        outputs = self.structured_outputs
        if self.response_format:
            yield Constraint("json", self.response_format.required_schema, "response_format")
        if outputs.json_object:
            yield Constraint("json", ANY_OBJECT, "structured_outputs.json_object")
        yield Constraint("json", outputs.json_schema, "structured_outputs.json")
        yield Constraint("regex", outputs.regex, "structured_outputs.regex")
        yield Constraint("choice", outputs.choice, "structured_outputs.choice")
        yield Constraint("json", self.guided_json, "guided_json")
        yield Constraint("regex", self.guided_regex, "guided_regex")
        yield Constraint("choice", self.guided_choice, "guided_choice")
