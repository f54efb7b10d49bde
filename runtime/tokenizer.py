"""A bundle's tokenizer."""

import contextlib
import re
from collections.abc import Mapping, Sequence
from functools import cached_property

import tokenizers

from moeforge.runtime.bundle import Bundle
from moeforge.runtime.chat_template import ChatTemplate
from moeforge.runtime.control_tokens import ControlTokens
from moeforge.runtime.errors import RequestError
from moeforge.runtime.text_stream import INCOMPLETE

TOKENIZER = "tokenizer.json"
CHAT_TEMPLATE = "chat_template.jinja"

# A byte-level vocabulary spells a printable byte as itself, and the others as the letters from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_OTHERS = [byte for byte in range(0x100) if byte not in _PRINTABLE]
BYTE_OF_LETTER = {chr(byte): byte for byte in _PRINTABLE} | {chr(0x100 + at): byte for at, byte in enumerate(_OTHERS)}


class Tokenizer:
    def __init__(self, bundle: Bundle) -> None:
        self._bundle = bundle
        self._tokenizer = tokenizers.Tokenizer.from_buffer(bundle.read(TOKENIZER))
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        added = self._tokenizer.get_added_tokens_decoder()
        self._special_names: dict[int, str] = {token: each.content for token, each in added.items() if each.special}
        self.has_chat_template = CHAT_TEMPLATE in bundle.manifest.files
        self._template_source = bundle.read(CHAT_TEMPLATE) if self.has_chat_template else b""

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """A raw text, in which the name of a special token is that token."""
        return list(_encoding(self._tokenizer, text, add_special_tokens).ids)

    def offsets(self, text: str) -> list[int]:
        """Where in the text each token of `encode` begins."""
        offsets, covered = [], 0
        for start, end in _encoding(self._tokenizer, text, add_special_tokens=True).offsets:
            offsets.append(min(start, covered) if end else covered)  # a span may leave out its leading space
            covered = max(covered, end)
        return offsets

    def encode_chat(self, messages: Sequence[Mapping[str, str]], next_turn: bool = True) -> list[int]:
        """The conversation and, with `next_turn`, the opening of the assistant's. The messages' text stays text."""
        rendered = self.chat_template.render(self._control_tokens.marked(messages), next_turn)
        tokenizer, text = self._control_tokens.for_encoding(rendered)
        return list(_encoding(tokenizer, text, add_special_tokens=False).ids)  # the template writes the start token

    def names_control_token(self, messages: Sequence[Mapping[str, str]]) -> bool:
        """Whether `encode_chat` has to keep a name in these messages from becoming a token."""
        return bool(self._control_tokens.marked(messages) != list(messages))

    def decode(self, tokens: Sequence[int], skip_special_tokens: bool = True) -> str:
        return str(self._tokenizer.decode(list(tokens), skip_special_tokens=skip_special_tokens))

    def spelling(self, token: int) -> str | None:
        """The vocabulary's own entry."""
        entry: str | None = self._tokenizer.id_to_token(token)
        return entry

    def special_token(self, role: str) -> int | None:
        """The id of the "bos_token", say."""
        name = self._bundle.manifest.special_tokens.get(role)
        token: int | None = self._tokenizer.token_to_id(name) if name else None
        return token

    def special_tokens_in(self, texts: Sequence[str]) -> dict[int, str]:
        """The special tokens that the texts name, by id."""
        tokens = {token for text in texts for token in self.encode(text, add_special_tokens=False)}
        return {token: self._special_names[token] for token in tokens & self._special_names.keys()}

    def token_bytes(self, token: int) -> bytes:
        """What a token adds in the middle of a text, which may be part of a character."""
        # A decoder may drop the space before a text's first token, so take the second of two.
        once, twice = (self.decode([token] * count, skip_special_tokens=False) for count in (1, 2))
        if INCOMPLETE in once and (entry := self.spelling(token)):
            if re.fullmatch("<0x[0-9A-F]{2}>", entry):
                return bytes.fromhex(entry[3:5])
            if all(letter in BYTE_OF_LETTER for letter in entry):
                return bytes(BYTE_OF_LETTER[letter] for letter in entry)
        return twice[len(once) :].encode()

    @cached_property
    def chat_template(self) -> ChatTemplate:
        if not self.has_chat_template:
            raise RequestError("This model has no chat template. Give it a plain prompt to continue.")
        return ChatTemplate(self._template_source.decode(), self._bundle.manifest.special_tokens)

    @cached_property
    def _control_tokens(self) -> ControlTokens:
        """The special tokens, and the added tokens that frame a turn, which some models do not declare special."""
        framing: set[int] = set()
        for roles in (("user", "assistant", "user"), ("system", "user")):
            with contextlib.suppress(RequestError):  # a template may refuse a role
                chat = self.chat_template.render([{"role": role, "content": "a"} for role in roles], next_turn=False)
                framing.update(self.encode(chat, add_special_tokens=False))
        added = self._tokenizer.get_added_tokens_decoder()
        framing = {token for token in framing & added.keys() if added[token].content.strip()}
        return ControlTokens(self._tokenizer, framing | self._special_names.keys())


def _encoding(tokenizer: tokenizers.Tokenizer, text: str, add_special_tokens: bool) -> tokenizers.Encoding:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RequestError(f"The text is not valid UTF-8 at character {error.start}.") from error
    # Unlike `encode`, this lets other threads run meanwhile.
    encoding: tokenizers.Encoding = tokenizer.encode_batch([text], add_special_tokens=add_special_tokens)[0]
    return encoding


def load_tokenizer(bundle: Bundle) -> Tokenizer | None:
    return Tokenizer(bundle) if TOKENIZER in bundle.manifest.files else None
