"""Checks which of a folder's chat templates get their own tool call format, and that none loses a message.

llama.cpp has some eighty real ones in `models/templates`. The model is a script: it writes calls exactly as
the template renders them, under our grammar, and our parser must give the same calls back.
"""

import argparse
import json
import re
import tempfile
from collections import Counter
from dataclasses import astuple, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from transformers import AutoTokenizer

from app.config import GeneratorConfig
from app.engine.input_processor import make_engine_request, process_inputs
from app.engine.served_model import ServedModel
from app.errors import RoundhouseError
from app.messages import ChatPrompt, Delta, GenerateRequest, Target, Tool
from app.text.history import tool_schema
from app.text.loading import TokenizerLoader
from app.text.output_processor import PromptOutputs
from app.text.tokenizer import Tokenizer
from benchmarks.inputs import SMALL

Message = dict[str, Any]

# The templates come without their tokenizers, so these are the tokens that end their models' turns.
END_TOKENS = re.findall(
    r"\S+",
    "</s> <|im_end|> <|eot_id|> <|eom_id|> <|end_of_text|> <|return|> <|call|> <seed:eos> <|message_sep|> "
    "<|END_OF_TURN_TOKEN|> <|ifm|im_end|> <|end_of_msg|> <end_of_sentence> [e~[ <SPECIAL_12> <end_of_turn> "
    "<sep> <turn|> <|tool_response> <|role_end|> <|eot|> </assistant> <|content_model_end_sampling|> "
    "<|calls|> <\uff5cend\u2581of\u2581sentence\uff5c> <\uff5chy_eos:opensource\uff5c>",
)
STRING = {"type": "string", "description": "A text."}
PROPERTIES = {
    "city": STRING,
    "days": {"type": "integer", "description": "How many days."},
    "hours": {"type": "array", "items": {"type": "number"}, "description": "Which hours."},
    "metric": {"type": "boolean", "description": "Whether in Celsius."},
    "near": {"type": "object", "additionalProperties": STRING, "description": "Places."},
}
TOOLS = (
    Tool("get_weather", "The weather.", {"type": "object", "properties": PROPERTIES, "required": ["city"]}),
    Tool("get_time", "The time.", {"type": "object", "properties": {"zone": STRING}, "required": []}),
)
WEATHER = {
    "city": "São Paulo, 12",
    "days": 3,
    "hours": [6, 7.5],
    "metric": True,
    "near": {"lake": "Billings"},
}
CALLS = [("get_weather", WEATHER), ("get_time", {"zone": "UTC"})]
QUESTION = {"role": "user", "content": "How is the weather?"}


@dataclass(frozen=True)
class Result:
    calls: str  # `round trip`, `fallback`, `FAILED`, or `-` if the template renders no call
    reasoning: str  # `separated`, `FAILED`, or `-` if the template renders none
    messages: str  # `kept`, `LOST`, or `-` if the template renders no plain chat
    tool_format: str


class Trial:
    """One template, on a tokenizer that has the end tokens."""

    def __init__(self, base: ServedModel, oracle: Any, template: str) -> None:
        config = replace(base.tokenizer.config, default=template)
        self.model = replace(base, tokenizer=Tokenizer(base.vocabulary, config, base.tokenizer.eos_tokens))
        self._oracle, self._template = oracle, template

    def result(self) -> Result:
        return Result(self._calls(), self._reasoning(), self._messages(), self.model.profile.tool_format)

    def _calls(self) -> str:
        for calls in (CALLS, CALLS[:1]):
            listed = [
                {"id": f"call0000{i}", "type": "function", "function": {"name": name, "arguments": arguments}}
                for i, (name, arguments) in enumerate(calls)
            ]
            answer = {"role": "assistant", "content": "", "reasoning_content": "", "tool_calls": listed}
            rendered = self._render([QUESTION, answer], tools=list(map(tool_schema, TOOLS)))
            if all(name in rendered.rpartition(QUESTION["content"])[2] for name, _ in calls):
                if self.model.profile.warning:
                    return "fallback"
                _, text, parsed = self._play(self._script(answer, thinking=False), thinking=False)
                return "round trip" if parsed == calls and not text.strip() else "FAILED"
        return "-"

    def _reasoning(self) -> str:
        for key in ("reasoning_content", "thinking"):
            script = self._script({"content": "It is mild.", key: "I recall the forecast."}, thinking=True)
            if "I recall" in script:
                reasoning, text, _ = self._play(script, thinking=True)
                is_right = (reasoning.strip(), text.strip()) == ("I recall the forecast.", "It is mild.")
                return "separated" if is_right else "FAILED"
        return "-"

    def _messages(self) -> str:
        roles = ("system", "developer", "user", "assistant", "system", "user")
        chat = [{"role": role, "content": f"Message{index}"} for index, role in enumerate(roles)]
        if QUESTION["content"] not in self._render([QUESTION], tools=None):
            return "-"
        try:
            prompt = self.model.decode(self.model.encode(ChatPrompt(chat)).token_ids)
        except RoundhouseError:
            return "LOST"
        return "kept" if all(message["content"] in prompt for message in chat) else "LOST"

    def _script(self, answer: Message, thinking: bool) -> str:
        """Return what the template puts after the generation prompt for an answer, up to the end token."""
        options = {"tools": list(map(tool_schema, TOOLS)), "enable_thinking": thinking, "thinking": thinking}
        prompt, whole = (
            self._render(messages, **options, add_generation_prompt=len(messages) == 1).rpartition(
                QUESTION["content"]
            )[2]
            for messages in ([QUESTION], [QUESTION, {"role": "assistant"} | answer])
        )
        pieces = [re.findall(r"<[^<>\s]+>|.", text, re.DOTALL) for text in (prompt, whole)]
        shared = next(
            (i for i, pair in enumerate(zip(*pieces, strict=False)) if len(set(pair)) > 1), len(pieces[0])
        )
        script = re.split("|".join(map(re.escape, END_TOKENS)), "".join(pieces[1][shared:]))[0].rstrip()
        end = self.model.profile.output_format.reasoning_tags.end
        if thinking:  # a model cannot reason if its prompt has already closed the reasoning
            return "" if "".join(pieces[0][shared:]).rstrip().endswith(end) else script
        return script.partition(end)[2].lstrip() if end in script.partition("get_")[0] else script

    def _render(self, messages: list[Message], **options: Any) -> str:
        try:
            return str(
                self._oracle.apply_chat_template(
                    messages, chat_template=self._template, tokenize=False, **options
                )
            )
        except Exception:
            return ""

    def _play(self, script: str, thinking: bool) -> tuple[str, str, list[tuple[str, Any]]]:
        """Return the reasoning, the text and the calls that a model gives if it wants to write `script`."""
        chat = ChatPrompt([QUESTION], {"enable_thinking": thinking}, tools=TOOLS)
        request, model, deltas = GenerateRequest(Target("m"), chat, max_tokens=1000), self.model, []
        [prompt] = process_inputs(model, request)
        output = make_engine_request(model, request, prompt, 0, PromptOutputs(), deltas.append).listener
        if (spec := prompt.grammars.spec).starts_in_reasoning and spec.reasoning_tags and not thinking:
            script = f"\n{spec.reasoning_tags.end}{script}"  # as the masker forces it
        vocabulary, rest = model.byte_vocabulary().tokens, script.encode()
        while True:
            mask = output.next_mask()
            allowed = np.flatnonzero(mask)
            fitting = [token for token in allowed if vocabulary[token] and rest.startswith(vocabulary[token])]
            if fitting:
                token = int(max(fitting, key=lambda token: len(vocabulary[token])))
                rest = rest[len(vocabulary[token]) :]
            elif rest or not mask[token := min(model.tokenizer.eos_tokens)]:
                return "", f"The grammar stops before {rest[:40]!r}.", []
            if not output.on_token(token, None):
                return _assemble(deltas) if not rest else ("", f"It ended before {rest[:40]!r}.", [])


def _assemble(deltas: list[Delta]) -> tuple[str, str, list[tuple[str, Any]]]:
    pieces = [piece for delta in deltas for piece in delta.calls]
    calls = [
        (first.name, json.loads("".join(piece.arguments for piece in pieces if piece.index == first.index)))
        for first in pieces
        if first.name
    ]
    return "".join(d.reasoning for d in deltas), "".join(d.text for d in deltas), calls


def base_model(folder: Path) -> tuple[ServedModel, Any]:
    """Return a model without weights whose tokenizer has the end tokens, and that tokenizer."""
    oracle = AutoTokenizer.from_pretrained(SMALL)
    oracle.add_tokens(END_TOKENS, special_tokens=True)
    oracle.save_pretrained(folder)
    ends = oracle.convert_tokens_to_ids(END_TOKENS)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": ends}))
    tokenizer = TokenizerLoader(folder, len(oracle)).base
    return ServedModel("", GeneratorConfig(source=SMALL), 32768, tokenizer), oracle


def main(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, help="a folder of .jinja files")
    paths = sorted(parser.parse_args().folder.glob("*.jinja"))
    with tempfile.TemporaryDirectory() as folder:
        base, oracle = base_model(Path(folder))
    results = []
    for path in paths:
        results.append(result := Trial(base, oracle, path.read_text()).result())
        print(f"{path.stem:50}", *(f"{value:13}" for value in astuple(result)), flush=True)
    for column in ("calls", "reasoning", "messages"):
        print(f"{column}: {dict(Counter(getattr(result, column) for result in results))}")
