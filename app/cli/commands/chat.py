"""`roundhouse chat`: talks to a running server."""

import argparse
import math
import sys
from contextlib import suppress
from itertools import groupby
from typing import TYPE_CHECKING

from app.cli.arguments import add_url, between
from app.cli.terminal import escape_controls, print_note
from app.errors import InvalidRequest, RoundhouseError

if TYPE_CHECKING:
    from app.cli.conversation import Conversation

_HELP = (
    "Ctrl-C ends an answer, /model NAME switches, /image FILE attaches, /clear forgets, "
    "/exit or Ctrl-D leaves."
)


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("prompt", nargs="*", metavar="PROMPT", help="`-` stands for standard input; with none, converse")
    add_url(parser)
    add("-m", "--model", help="default: the first router that has routes, else the first generator")
    add("--system", metavar="TEXT", help="a system prompt")
    add("--image", action="append", default=[], metavar="FILE", help="or a URL; it may be repeated")
    add("--temperature", type=between(0, 2), help="default: the model's")
    add("--max-tokens", type=between(1, math.inf, int), metavar="N", help="of each answer")


def run(arguments: argparse.Namespace) -> None:
    """Ask a running server one question, or hold a conversation."""
    from app.cli.connection import Connection
    from app.cli.conversation import Conversation

    flags = {"temperature": arguments.temperature, "max_tokens": arguments.max_tokens}
    options = {key: value for key, value in flags.items() if value is not None}
    server = Connection(arguments.url, prefer_admin=False)
    conversation = Conversation(server, arguments.model, arguments.system, options)
    for image in arguments.image:
        conversation.attach(image)
    if arguments.prompt or not sys.stdin.isatty():
        conversation.ask(_read_prompt(arguments.prompt or ["-"]))
    else:
        _chat_loop(conversation)


def _read_prompt(words: list[str]) -> str:
    """Join the arguments into a prompt, with standard input in place of `-`."""
    groups = groupby(words, key=lambda word: word == "-")
    prompt = "\n\n".join(_read_stdin() if piped else " ".join(group) for piped, group in groups)
    if not prompt.strip():
        raise InvalidRequest("The prompt is empty. Give it as an argument, or on standard input.")
    return prompt


def _read_stdin() -> str:
    with suppress(UnicodeDecodeError):
        if "\0" not in (text := sys.stdin.buffer.read().decode("utf-8-sig")):
            return text.replace("\r\n", "\n").replace("\r", "\n").strip()
    raise InvalidRequest("Standard input is not UTF-8 text. Convert it, for example with `iconv -t UTF-8`.")


def _chat_loop(conversation: "Conversation") -> None:
    with suppress(ImportError):
        import readline  # noqa: F401  (gives `input` line editing and a history)
    print_note(_HELP)
    while True:
        try:
            line = input(f"{escape_controls(conversation.model)}> ").strip()
            match line.split():
                case []:
                    pass
                case ["/exit" | "/quit"]:
                    return
                case ["/clear"]:
                    conversation.clear()
                case ["/model", name]:
                    conversation.switch_model(name)
                case ["/image", _, *_]:
                    conversation.attach(line.removeprefix("/image").strip().strip("'\""))
                case [word] if word.startswith("/") and word[1:].isalpha():
                    print_note(f"{_HELP} Models: {', '.join(conversation.chat_models())}")
                case _:
                    conversation.ask(line)
        except KeyboardInterrupt:
            print()
        except RoundhouseError as error:
            print_note(error.message)
        except EOFError:
            print()
            return
