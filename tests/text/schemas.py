"""Tool schemas as pydantic writes them, and a model that fills them in at random."""

import datetime
import decimal
import enum
import json
import random
import uuid
from ipaddress import IPv4Address
from pathlib import Path
from typing import Annotated, Any, Literal

import jsonschema
import numpy as np
from pydantic import AnyUrl, BaseModel, ConfigDict, Field, SecretStr, create_model

from app.engine.input_processor import make_engine_request, process_inputs
from app.messages import ChatPrompt, GenerateRequest, Target, Tool, ToolChoice
from app.text.output_processor import PromptOutputs
from tests.text.asking import Answer


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: Annotated[int, Field(ge=1, le=9)]


class Dog(BaseModel):
    model_config = ConfigDict(extra="forbid")
    kind: Literal["dog"]
    collar: Colour | None = None


class Node(BaseModel):
    value: bool
    next: "Node | None" = None


FIELDS = {
    "any": Any,
    "bytes": bytes,
    "date": datetime.date,
    "datetime": datetime.datetime,
    "decimal": decimal.Decimal,
    "dict": dict[str, int],
    "dict by enum": dict[Colour, float],
    "dict by pattern": dict[Annotated[str, Field(pattern="^k[0-9]$")], bool],
    "dict by short key": dict[Annotated[str, Field(max_length=2)], bool],
    "discriminated": Annotated[Cat | Dog, Field(discriminator="kind")],
    "enum": Colour,
    "float": Annotated[float, Field(gt=0, lt=1)],
    "frozenset": frozenset[int],
    "ip": IPv4Address,
    "list": Annotated[list[Dog], Field(min_length=1, max_length=2)],
    "literals": Literal[1, "one", None],
    "multiple": Annotated[int, Field(multiple_of=5, ge=0, le=50)],
    "optional enum": Colour | None,
    "optional text": str | None,
    "path": Path,
    "pattern": Annotated[str, Field(pattern=r"^\d{3}-[a-z]+$", max_length=8)],
    "recursive": Node,
    "secret": SecretStr,
    "set": set[str],
    "sized dict": Annotated[dict[str, bool], Field(min_length=1, max_length=2)],
    "text": Annotated[str, Field(min_length=2, max_length=5)],
    "timedelta": datetime.timedelta,
    "tuple": tuple[int, str],
    "union": int | str | list[bool],
    "url": AnyUrl,
    "uuid": uuid.UUID,
}
PYDANTIC_SCHEMAS = {
    name: create_model("Arguments", value=(annotation, ...), flag=(bool, False)).model_json_schema()
    for name, annotation in FIELDS.items()
}


def call_at_random(model, schema, seed, strict=None):
    """Return a required call whose tokens are picked at random, and the keywords that were not enforced.

    As it grows, it prefers what ends a value, so that it ends.
    """
    chat = ChatPrompt(
        [{"role": "user", "content": "Go"}],
        {"enable_thinking": False},
        tools=(Tool("f", None, schema, strict),),
    )
    request = GenerateRequest(
        Target("m"), chat, max_tokens=600, tool_choice=ToolChoice("required", parallel=False)
    )
    [prompt] = process_inputs(model, request)
    deltas, rng = [], random.Random(seed)
    output = make_engine_request(model, request, prompt, 0, PromptOutputs(), deltas.append).listener
    form = prompt.grammars.spec.tool_call_format.arguments
    closings = (
        [text.lstrip("\n") for _, text in form.raw_strings] + [form.syntax and form.syntax.quote]
        if form
        else []
    )
    wishes = [
        [*model.vocabulary.backend.encode(text).ids] for text in [*filter(None, closings), *"\"'}])", "</"]
    ]
    pending = []
    for step in range(request.max_tokens):
        mask = output.next_mask()
        if not (pending and mask[pending[0]]):
            possible = [wish for wish in wishes if mask[wish[0]]]
            if possible and rng.random() < step / 60:
                pending = list(possible[0] if rng.random() < 0.7 else rng.choice(possible))
            else:
                allowed = np.flatnonzero(mask)
                pending = [int(allowed[rng.randrange(len(allowed))])]
        if not output.on_token(pending.pop(0), None):
            break
    return Answer.of(0, deltas), prompt.grammars.ignored


def check_call(model, schema, seed):
    """Check a random call against the schema. Returns the ignored keywords, or None if it never ended."""
    answer, ignored = call_at_random(model, schema, seed)
    if answer.finish == "length":
        return None
    [(_, arguments)] = answer.calls
    errors = jsonschema.validators.validator_for(schema)(schema).iter_errors(json.loads(arguments))
    assert ignored or not [error.message for error in errors], arguments
    return ignored
