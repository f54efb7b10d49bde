"""`run`: completions and chats in the terminal."""

import io
import sys
from collections.abc import Iterator

from moeforge.runtime import Engine, RequestError
from moeforge.runtime.engine import MAX_CHARACTERS_PER_TOKEN, Prompt, Settings


def run(engine: Engine, prompt: str | None, chat: bool, settings: Settings) -> None:
    """Answers `prompt`, or else all of standard input, or on a terminal each line until the input ends."""
    messages: list[dict[str, str]] = []
    for text in _standard_input(MAX_CHARACTERS_PER_TOKEN * engine.context) if prompt is None else [prompt]:
        if not text:
            raise RequestError("The prompt is empty. Give one with --prompt, or on standard input.")
        if chat:
            messages.append({"role": "user", "content": text})
            messages.append({"role": "assistant", "content": _stream(engine, engine.chat_prompt(messages), settings)})
        elif engine.tokenizer:
            _stream(engine, text, settings)
        else:
            print(*engine.generate([_token_ids(text)], **settings)[0].token_ids)


def _standard_input(limit: int) -> Iterator[str]:
    """Reads just past `limit` characters at most, which is enough for the engine to refuse them."""
    stream = io.TextIOWrapper(sys.stdin.buffer, "utf-8-sig", errors="surrogateescape")
    if not sys.stdin.isatty():
        yield stream.read(limit + 1)
        return
    while True:
        print("> ", end="", file=sys.stderr, flush=True)
        if not (line := stream.readline()):
            return
        if line.strip():
            yield line.rstrip("\n")


def _stream(engine: Engine, prompt: Prompt, settings: Settings) -> str:
    pieces = []
    for piece in engine.stream(prompt, **settings):
        print(piece, end="", flush=True)
        pieces.append(piece)
    print()
    return "".join(pieces)


def _token_ids(text: str) -> list[int]:
    try:
        return [int(word) for word in text.replace(",", " ").split()]
    except ValueError as error:
        raise RequestError('This bundle has no tokenizer. Give the prompt as token ids, such as "1 2 3".') from error
