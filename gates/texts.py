"""Reads a gate's text: the built-in probe, or the user's plain text or JSON Lines."""

import json
from dataclasses import dataclass
from importlib import resources
from pathlib import Path

from moeforge.gates.errors import GateInputError

MAX_BYTES = 4_000_000
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")


@dataclass(frozen=True)
class Text:
    name: str
    content: str | list[dict[str, str]]  # plain text, or the messages of a chat
    prompt: int = 0  # the characters or messages at its start that are given, and not scored

    @property
    def plain(self) -> str:
        return self.content if isinstance(self.content, str) else "\n\n".join(m["content"] for m in self.content)


def probe_texts() -> list[Text]:
    return packaged_texts(__package__, "probe")


def packaged_texts(package: str, name: str) -> list[Text]:
    return _records(resources.files(package).joinpath(f"{name}.jsonl").read_text("utf-8"), name)


def read_texts(file: Path, max_bytes: int = MAX_BYTES) -> list[Text]:
    if file.stat().st_size > max_bytes:
        raise GateInputError(f"{file} is larger than the limit of {max_bytes // 10**6} MB. Shorten it.")
    try:
        content = file.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise GateInputError(f"{file} is not UTF-8 text (byte {error.start}). Save it as UTF-8.") from error
    if not content.strip():
        raise GateInputError(f"{file} is empty. Give a file with some text.")
    return _records(content, file.name) if file.suffix.lower() in JSON_SUFFIXES else [Text(file.name, content.strip())]


def _records(content: str, source: str) -> list[Text]:
    # Not splitlines, which also splits at separators that JSON allows inside a string.
    lines = enumerate(content.split("\n"), start=1)
    return [_record(line, f"{source}, line {number}") for number, line in lines if line.strip()]


def _record(line: str, place: str) -> Text:
    try:
        record = json.loads(line)
    except ValueError as error:
        raise GateInputError(f"{place} is not valid JSON ({error}). Put one JSON object on each line.") from error
    match record:
        case {"text": str(text)}:
            return Text(str(record.get("name", place)), text)
        case {"messages": [_, *_] as messages} if all(_is_message(message) for message in messages):
            return Text(str(record.get("name", place)), list(messages))
        case {"prompt": str(prompt), "completion": str(completion)}:
            return Text(str(record.get("name", place)), prompt + completion, len(prompt))
        case {"prompt": [_, *_] as prompt, "completion": [_, *_] as completion} if all(
            map(_is_message, (*prompt, *completion))
        ):
            return Text(str(record.get("name", place)), [*prompt, *completion], len(prompt))
    raise GateInputError(
        f'{place} needs a "text", a "prompt" and a "completion", or "messages" that each have a "role" and a "content".'
    )


def _is_message(message: object) -> bool:
    return isinstance(message, dict) and all(isinstance(message.get(key), str) for key in ("role", "content"))
