"""Turns chats into token sequences with the server's own code, and marks the tokens that are learned."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from app.config import ImagesConfig
from app.engine.images.inputs import ImageReader
from app.engine.images.loading import seeing_config
from app.engine.prompt_images import PromptTile
from app.errors import ContextLengthExceeded, InvalidRequest, LoadError
from app.messages import ChatPrompt, TextPrompt
from app.models.checkpoint import max_model_len, read_config
from app.sources.tokenizer_files import Files, tokenizer_files
from app.text.loading import TokenizerLoader

_PROMPT_END_TOKENS = 16  # enough to hold a reasoning tag


@dataclass(frozen=True)
class TrainingChat:
    """A chat with the assistant's answers in it."""

    place: str  # its file and line, for messages
    chat: ChatPrompt
    answers: tuple[int, ...]  # the indexes of the messages to learn, ascending


@dataclass
class TrainingSequence:
    """The tokens of one or more prompts, each followed by its answer."""

    token_ids: list[int]
    learned: list[int]  # the positions of the answers' tokens, ascending
    tiles: list[PromptTile] = field(default_factory=list, repr=False)


class ChatEncoder:
    """Encodes training chats. Each answer follows exactly the tokens that a server would prompt it with."""

    def __init__(self, folder: Path, adapter_files: Files, max_length: int | None = None) -> None:
        config = read_config(folder).get_text_config()
        self.max_length = min(filter(None, (max_length, max_model_len(config))))
        self.tokenizer, _ = TokenizerLoader(folder, config.vocab_size).load(adapter_files, config.vocab_size)
        if self.tokenizer.config.default is None:
            raise LoadError("This model has no chat template. Train its instruction-tuned version.")
        self._images, vocabulary = None, self.tokenizer.vocabulary.backend
        if multimodal := seeing_config(folder):
            files = tokenizer_files(folder) | adapter_files
            self._images = ImageReader.load(multimodal, ImagesConfig(), files, vocabulary)

    def encode(self, row: TrainingChat) -> list[TrainingSequence]:
        """Return one sequence, or several if the template rewrites a turn once another follows it."""
        sequences: list[TrainingSequence] = []
        for index in row.answers:
            prompt, tiles = self._encode(_up_to(row.chat, index))
            token_ids = prompt + self._answer(row.chat, index, prompt)
            if len(token_ids) > self.max_length:
                raise ContextLengthExceeded(f"It has over {self.max_length} tokens.", "messages")
            learned = list(range(len(prompt), len(token_ids)))
            if sequences and prompt[: len(sequences[-1].token_ids)] == sequences[-1].token_ids:
                learned = sequences.pop().learned + learned
            sequences.append(TrainingSequence(token_ids, learned, tiles))
        return sequences

    def _answer(self, chat: ChatPrompt, index: int, prompt: list[int]) -> list[int]:
        """Return what the model must generate after `prompt` to give a message, up to its end token."""
        whole, _ = self._encode(replace(_up_to(chat, index + 1), add_generation_prompt=False))
        answer = self._continuation(prompt, whole)
        if answer is None:
            answer = self._own_part(chat, index, prompt, whole)
        ends = self.tokenizer.eos_tokens
        if (last := next((i for i, token in enumerate(answer) if token in ends), None)) is not None:
            return answer[: last + 1]
        if not ends:
            raise LoadError("This model has no end token, so it could not learn to end an answer.")
        named = self.tokenizer.vocabulary.backend.token_to_id(
            self.tokenizer.config.named_tokens.get("eos_token", "")
        )
        return [*answer, min(ends) if named is None else named]

    def _continuation(self, prompt: list[int], whole: list[int]) -> list[int] | None:
        """Return the tokens that follow `prompt` in `whole`, or None if its text does not begin so."""
        shared, decode = shared_length(prompt, whole), self.tokenizer.vocabulary.decode
        if shared == len(prompt):
            return whole[shared:]
        # The prompt's last characters may be in one token with the answer's first.
        start = max(shared - 1, 0)  # a decoder may drop the space before a first token
        ending = decode(prompt[start:])
        for end in range(shared + 1, min(len(whole), len(prompt) + _PROMPT_END_TOKENS) + 1):
            if (text := decode(whole[start:end])).startswith(ending):
                return self._text(text.removeprefix(ending)) + whole[end:]
        return None

    def _own_part(self, chat: ChatPrompt, index: int, prompt: list[int], whole: list[int]) -> list[int]:
        """Return a message's tokens, if the template's prompt is not what it writes before a message."""
        earlier = _up_to(chat, index)
        probes = (
            replace(
                earlier,
                messages=[*earlier.messages, {"role": "assistant", "content": text}],
                add_generation_prompt=False,
            )
            for text in ("Probe", "7")
        )
        answer = whole[min(shared_length(whole, self._encode(probe)[0]) for probe in probes) :]
        tags = self.tokenizer.template.profile.output_format.reasoning_tags
        decode = self.tokenizer.vocabulary.decode
        if decode(prompt[-_PROMPT_END_TOKENS:]).rstrip().endswith(tags.start):
            if tags.end not in decode(answer):  # the server would take the whole answer for reasoning
                reasoning = chat.messages[index].get("reasoning_content", "")
                return self._text(f"{reasoning}\n{tags.end}\n\n") + answer
            return self._continuation(self._text(tags.start), answer) or answer
        return answer

    def _encode(self, chat: ChatPrompt) -> tuple[list[int], list[PromptTile]]:
        if not chat.shown_images():
            return self.tokenizer.encode(chat, self.max_length), []
        if self._images is None:
            raise InvalidRequest("It has an image, but this model takes text only.", "messages")
        if not all(image.is_inline for image in chat.shown_images()):
            raise InvalidRequest("Training fetches no image. Download it, and give its path.", "messages")
        token_ids, images = self._images.encode(chat, self.tokenizer, self.max_length, None)
        return token_ids, images.tiles

    def _text(self, text: str) -> list[int]:
        return self.tokenizer.encode(TextPrompt(text, add_special_tokens=False))


def shared_length(*sequences: list[int]) -> int:
    """Return how many tokens all the sequences begin with."""
    differing = (i for i, column in enumerate(zip(*sequences, strict=False)) if len(set(column)) > 1)
    return next(differing, min(map(len, sequences)))


def _up_to(chat: ChatPrompt, index: int) -> ChatPrompt:
    return replace(chat, messages=chat.messages[:index])
