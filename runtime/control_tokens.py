"""Keeps the name of a control token in a message from becoming that token, which would let a user forge a turn.

Before the template is rendered, a mark is put inside each such name in the messages. The names that are still whole
afterwards are the template's. They get the mark in front, and the other marks are removed. The text then goes to a copy
of the tokenizer that knows its control tokens only with the mark in front. The mark is random, so no user can write it.
"""

import json
import re
import secrets
from collections.abc import Collection, Mapping
from functools import cached_property
from itertools import groupby
from typing import Any

import tokenizers


class ControlTokens:
    def __init__(self, tokenizer: tokenizers.Tokenizer, ids: Collection[int]) -> None:
        added = tokenizer.get_added_tokens_decoder()
        self._source = tokenizer
        self._ids = {token for token in ids if len(added[token].content) > 1}  # one character is text as it is
        self._names = names = {added[token].content for token in self._ids}
        self._normalized = any(added[token].normalized for token in self._ids)
        self._pattern = _any_of(sorted(names)) if names else "(?!)"
        self._longest = max(map(len, names), default=0)
        self._beginnings = {name[:cut] for name in names for cut in range(1, len(name))}
        self._endings = {name[cut:] for name in names for cut in range(1, len(name))}
        self._mark = f"{secrets.randbits(128):039d}"  # digits, which a template's filters leave alone

    def marked(self, value: Any) -> Any:
        """A copy of the messages in which no string holds a whole name, or can complete one with the text beside it."""
        if isinstance(value, Mapping):
            return {key: each if _is_keyword(key, each) else self.marked(each) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return [self.marked(each) for each in value]
        if not isinstance(value, str) or not (core := value.strip()):
            return value
        text = re.sub(f"(?s)(?={self._pattern}).", lambda first: first[0] + self._mark, core)
        if any(core[:length] in self._endings for length in range(1, self._longest)):
            text = self._mark + text
        if any(core[-length:] in self._beginnings for length in range(1, self._longest)) or self._normalizes(core):
            text += self._mark
        return value.replace(core, text, 1)

    def for_encoding(self, rendered: str) -> tuple[tokenizers.Tokenizer, str]:
        """The tokenizer and the text for it, given what the template made of `marked` messages."""
        if self._mark not in rendered:
            return self._source, rendered
        parts = (re.sub(self._pattern, lambda name: self._mark + name[0], part) for part in rendered.split(self._mark))
        return self._renamed, "".join(parts)

    def _normalizes(self, text: str) -> bool:
        """Whether the tokenizer finds a name only after normalising, as NFKC does with full-width brackets."""
        if not self._normalized or self._source.normalizer is None:
            return False
        valid = text.encode(errors="replace").decode()  # the caller refuses invalid text when it encodes the chat
        return not self._ids.isdisjoint(self._source.encode_batch([valid], add_special_tokens=False)[0].ids)

    @cached_property
    def _renamed(self) -> tokenizers.Tokenizer:
        def renamed(name: str) -> str:
            return self._mark + name if name in self._names else name

        content = json.loads(self._source.to_str())
        for token in content["added_tokens"]:
            token["content"] = renamed(token["content"])
        # In the model too, which could otherwise look a name up as a word.
        model = content["model"]
        if isinstance(model["vocab"], dict):
            model["vocab"] = {renamed(name): token for name, token in model["vocab"].items()}
        else:
            model["vocab"] = [[renamed(name), score] for name, score in model["vocab"]]
        if "merges" in model:
            model["merges"] = [pair for pair in model["merges"] if self._names.isdisjoint([*pair, "".join(pair)])]
        if model.get("unk_token"):
            model["unk_token"] = renamed(model["unk_token"])
        return tokenizers.Tokenizer.from_str(json.dumps(content))


def _is_keyword(key: str, value: object) -> bool:
    """Templates compare these with fixed words, so a mark would change their meaning."""
    return key in ("role", "type") and isinstance(value, str) and value.isidentifier()


def _any_of(names: list[str]) -> str:
    """A pattern for the longest of the sorted names. It is a trie, since a tokenizer can have a thousand of them."""
    branches = [
        re.escape(first) + _any_of([name[1:] for name in group]) if first else ""
        for first, group in groupby(names, key=lambda name: name[:1])
    ]
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(reversed(branches))})"
