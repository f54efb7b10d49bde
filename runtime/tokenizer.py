"""A bundle's tokenizer."""

from collections.abc import Mapping, Sequence
from functools import cached_property

import tokenizers

from moeforge.runtime.bundle import Bundle
from moeforge.runtime.chat_template import ChatTemplate
from moeforge.runtime.errors import RequestError

TOKENIZER = "tokenizer.json"
CHAT_TEMPLATE = "chat_template.jinja"


class Tokenizer:
    def __init__(self, bundle: Bundle) -> None:
        self._bundle = bundle
        self._tokenizer = tokenizers.Tokenizer.from_file(str(bundle.folder / TOKENIZER))
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self.has_chat_template = CHAT_TEMPLATE in bundle.manifest.files

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise RequestError(f"The text is not valid UTF-8 at character {error.start}.") from error
        return list(self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids)

    def encode_chat(self, messages: Sequence[Mapping[str, str]]) -> list[int]:
        # The template writes the start token itself.
        return self.encode(self._chat_template.render(messages), add_special_tokens=False)

    def decode(self, tokens: Sequence[int], skip_special_tokens: bool = True) -> str:
        return str(self._tokenizer.decode(list(tokens), skip_special_tokens=skip_special_tokens))

    def spelling(self, token: int) -> str | None:
        """The vocabulary's own entry."""
        entry: str | None = self._tokenizer.id_to_token(token)
        return entry

    @cached_property
    def _chat_template(self) -> ChatTemplate:
        if not self.has_chat_template:
            raise RequestError("This model has no chat template. Give it a plain prompt to continue.")
        source = (self._bundle.folder / CHAT_TEMPLATE).read_text("utf-8")
        return ChatTemplate(source, self._bundle.manifest.special_tokens)


def load_tokenizer(bundle: Bundle) -> Tokenizer | None:
    return Tokenizer(bundle) if TOKENIZER in bundle.manifest.files else None
