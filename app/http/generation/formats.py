"""The formats that an answer can be asked for in. Each has the JSON Schema that it requires, if any."""

from typing import Any, Literal

from pydantic import Field

from app.http.generation.fields import JsonObject
from app.http.inputs import Part

ANY_OBJECT = {"type": "object"}


class PlainFormat(Part):
    type: Literal["text", "json_object"]

    @property
    def required_schema(self) -> dict[str, Any] | None:
        return ANY_OBJECT if self.type == "json_object" else None


class NamedSchema(Part):
    """The schema is enforced whatever `strict` says. The model is shown none of this."""

    required_schema: JsonObject = Field(default=ANY_OBJECT, alias="schema")
    name: str = "answer"
    description: str | None = None
    strict: bool | None = None


class SchemaFormat(NamedSchema):
    type: Literal["json_schema"]
