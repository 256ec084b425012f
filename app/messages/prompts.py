"""Refuses a prompt whose length alone shows that it cannot fit, since passing on megabytes is slow."""

from app.errors import ContextLengthExceeded
from app.messages.generation import ChatPrompt, Prompt, TextPrompt

MAX_TRUNCATED_SIZE = 2**21  # characters or tokens of an input that is to be truncated


def check_size(prompt: Prompt, limit: int, context_length: int) -> None:
    """Raise if a prompt has more than `limit` characters or token ids."""
    match prompt:
        case TextPrompt(text, suffix=suffix):
            size = len(text) + len(suffix)
        case ChatPrompt(messages, tools=tools):
            calls = [call["function"] for message in messages for call in message.get("tool_calls", ())]
            size = sum(len(m["content"]) + 1 for m in messages) + len(str(calls))
            size += sum(len(tool.description or "") for tool in tools)
            # Templates drop earlier reasoning, so a valid chat may have more of it than would fit.
            size = max(size, sum(len(message.get("reasoning_content", "")) for message in messages) // 8)
        case _:
            size = len(prompt)
    if size > limit:
        unit = "tokens" if isinstance(prompt, list) else "characters"
        message = f"The input has {size} {unit}, and the context holds {context_length} tokens."
        raise ContextLengthExceeded(message, prompt_param(prompt))


def prompt_param(prompt: Prompt) -> str:
    """Return the name of the request's field that holds this prompt."""
    return "messages" if isinstance(prompt, ChatPrompt) else "prompt"
