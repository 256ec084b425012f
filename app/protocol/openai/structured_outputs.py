"""The fields that constrain an output: `response_format`, and those of vLLM and llama-server."""

from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import Field

from app.errors import InvalidRequest
from app.messages import Constraint
from app.protocol.fields import (
    ANY_OBJECT_SCHEMA,
    JsonLimits,
    JsonObjectOrString,
    NamedJsonSchema,
    TextOrJsonFormat,
)
from app.protocol.objects import NonEmptyList, RequestObject, unsupported

Regex = Annotated[str, Field(max_length=2**16)]
Grammar = Annotated[str, Field(min_length=1, max_length=2**16, description="In GBNF or in Lark.")]
Choices = Annotated[NonEmptyList[str], Field(max_length=4096), JsonLimits]


class JsonSchemaResponseFormat(RequestObject):
    """A `response_format` that requires JSON matching a schema."""

    type: Literal["json_schema"]
    json_schema: NamedJsonSchema

    def constraint(self, param: str) -> Constraint:
        return self.json_schema.constraint(param)


class StructuredOutputsParams(RequestObject):
    """A constraint on the output, as vLLM takes it. Set at most one field."""

    no_op_keys = frozenset({"disable_any_whitespace", "disable_fallback"})
    unsupported_keys = (
        unsupported("constrain the whole answer, or offer 'tools'", structural_tag=[])
        | unsupported("use a 'grammar'", whitespace_pattern=[])
        | unsupported("set 'additionalProperties' in the schema", disable_additional_properties=[False])
    )

    json_schema: JsonObjectOrString | None = Field(default=None, alias="json")
    json_object: bool = False
    regex: Regex | None = None
    choice: Choices | None = None
    grammar: Grammar | None = None


class StructuredOutputFields(RequestObject):
    """The fields of a request that can constrain its output."""

    response_format: (
        Annotated[TextOrJsonFormat | JsonSchemaResponseFormat, Field(discriminator="type")] | None
    ) = None
    structured_outputs: StructuredOutputsParams = StructuredOutputsParams()
    guided_json: JsonObjectOrString | None = None
    guided_regex: Regex | None = None
    guided_choice: Choices | None = None
    guided_grammar: Grammar | None = None
    json_schema: JsonObjectOrString | None = None
    grammar: Grammar | Literal[""] = ""

    def constraint(self) -> Constraint | None:
        """Return the request's constraint, if it has one. Raise if it has several."""
        constraints = [constraint for constraint in self._candidates() if constraint.value is not None]
        if len(constraints) > 1:
            first, second = constraints[0].param, constraints[1].param
            raise InvalidRequest(f"Give one constraint, not both '{first}' and '{second}'.", second)
        return constraints[0] if constraints else None

    def _candidates(self) -> Iterator[Constraint]:
        """Yield a constraint for each field. Its value is None if the field is not set."""
        outputs = self.structured_outputs
        if self.response_format and (constraint := self.response_format.constraint("response_format")):
            yield constraint
        if outputs.json_object:
            yield Constraint("json", ANY_OBJECT_SCHEMA, "structured_outputs.json_object")
        yield Constraint("json", outputs.json_schema, "structured_outputs.json")
        yield Constraint("regex", outputs.regex, "structured_outputs.regex")
        yield Constraint("choice", outputs.choice, "structured_outputs.choice")
        yield Constraint("grammar", outputs.grammar, "structured_outputs.grammar")
        yield Constraint("grammar", self.guided_grammar, "guided_grammar")
        yield Constraint("json", self.guided_json, "guided_json")
        yield Constraint("regex", self.guided_regex, "guided_regex")
        yield Constraint("choice", self.guided_choice, "guided_choice")
        yield Constraint("grammar", self.grammar or None, "grammar")
        # Clients send the schema itself, or wrapped as in `response_format`.
        schema = self.json_schema
        if schema and isinstance(schema.get("schema"), dict):
            yield Constraint("json", schema["schema"], "json_schema", strict=schema.get("strict") is True)
        else:
            yield Constraint("json", schema, "json_schema")
