"""Does the bundle turn text into the tokens that the reference would?"""

from collections.abc import Sequence

from jinja2 import TemplateError
from transformers import TokenizersBackend

from moeforge.gates.passages import encode
from moeforge.gates.report import Check
from moeforge.gates.texts import Text
from moeforge.runtime.errors import RequestError
from moeforge.runtime.tokenizer import Tokenizer


def check_tokenizer(tokenizer: Tokenizer | None, reference: TokenizersBackend, texts: Sequence[Text]) -> Check:
    if tokenizer is None:
        return Check("tokenizer", False, "The reference has a tokenizer, and the bundle has none.")
    for text in texts:
        if _bundle_ids(tokenizer, text) != _reference_ids(reference, text):
            part = "tokenizer" if isinstance(text.content, str) else "chat template"
            return Check("tokenizer", False, f'The {part} gives other ids than the reference\'s for "{text.name}".')
    for token, expected in enumerate(reference.convert_ids_to_tokens(list(range(len(reference))))):
        if tokenizer.spelling(token) != expected:
            return Check("tokenizer", False, f"Token {token} is {tokenizer.spelling(token)!r}, not {expected!r}.")
    return Check("tokenizer", True, f"The vocabulary, and the ids of all {len(texts)} texts, are the reference's.")


def _bundle_ids(tokenizer: Tokenizer, text: Text) -> list[int] | None:
    try:
        return encode(text, tokenizer)
    except RequestError:  # no chat template, or one that refuses these roles
        return None


def _reference_ids(reference: TokenizersBackend, text: Text) -> object:
    if isinstance(text.content, str):
        return reference.encode(text.content, verbose=False)
    try:
        return reference.apply_chat_template(text.content, add_generation_prompt=True, return_dict=False)
    except (ValueError, TypeError, TemplateError):
        return None
