"""Does the bundle turn text into the tokens that the model was trained on?"""

from collections.abc import Iterator, Sequence
from pathlib import Path

from transformers import TokenizersBackend

from moeforge.export.tokenizer import default_template, ids_file
from moeforge.gates.report import Check
from moeforge.gates.source_tokenizer import TRICKY_TEXTS, source_encoder
from moeforge.gates.texts import Text
from moeforge.runtime.errors import RequestError
from moeforge.runtime.tokenizer import Tokenizer

Messages = list[dict[str, str]]

# A template may insist on a system message, or refuse one. One that takes neither chat is of no use.
SIMPLEST_CHATS = (
    [{"role": "user", "content": "Hello"}],
    [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}],
)
PIECE_CHARACTERS = 512  # the source's file reads a long text in pieces, since Tekken's merging is quadratic in a word


def check_tokenizer(tokenizer: Tokenizer | None, reference: TokenizersBackend, texts: Sequence[Text]) -> Check:
    """`reference` comes from `load_tokenizer`. It supplies the added tokens, and renders the chat template."""
    if tokenizer is None:
        return Check("tokenizer", False, "The reference has a tokenizer, and the bundle has none.")
    texts = [*texts, *(Text(ascii(text), text) for text in TRICKY_TEXTS)]
    file = ids_file(Path(reference.name_or_path))
    if fault := next(_faults(tokenizer, reference, file, texts), None):
        return Check("tokenizer", False, fault)
    source = file.name if file else "transformers"
    return Check("tokenizer", True, f"The vocabulary, and the ids of all {len(texts)} texts, are those of {source}.")


def _faults(
    tokenizer: Tokenizer, reference: TokenizersBackend, file: Path | None, texts: Sequence[Text]
) -> Iterator[str]:
    if file:
        yield from _faults_against_file(tokenizer, reference, file, texts)
    for text in texts:
        if isinstance(text.content, str):
            if tokenizer.encode(text.content) != reference.encode(text.content, verbose=False):
                yield f'The tokenizer gives other ids than the reference\'s for "{text.name}".'
        elif not _is_same_chat(tokenizer, reference, text.content):
            yield f'The chat template gives other ids than the reference\'s for "{text.name}".'
    for token, expected in enumerate(reference.convert_ids_to_tokens(list(range(len(reference))))):
        if tokenizer.spelling(token) != expected:
            yield f"Token {token} is {tokenizer.spelling(token)!r}, not {expected!r}."
    if tokenizer.has_chat_template or default_template(reference):
        outcomes = [_rendered(tokenizer, chat) for chat in SIMPLEST_CHATS]
        if not any(isinstance(outcome, str) and "Hello" in outcome for outcome in outcomes):
            cause = outcomes[0] if isinstance(outcomes[0], RequestError) else "It leaves out the user's text."
            yield f"The chat template cannot write a chat of one message. {cause}"


def _faults_against_file(
    tokenizer: Tokenizer, reference: TokenizersBackend, file: Path, texts: Sequence[Text]
) -> Iterator[str]:
    encode, added = source_encoder(file), reference.added_tokens_decoder
    # The file cannot judge a token that the tokenizer's settings add, or the name of one of Mistral's control tokens.
    unknown_to_file = {token for token, name in added.items() if encode(name.content) != [token]}
    for text in texts:
        for start in range(0, len(plain := text.plain), PIECE_CHARACTERS):
            piece = plain[start : start + PIECE_CHARACTERS]
            ids = tokenizer.encode(piece, add_special_tokens=False)
            named = any(added[token].content in piece for token in unknown_to_file.intersection(ids))
            if not named and ids != encode(piece):
                yield f'The tokenizer gives other ids than {file.name} for "{text.name}".'


def _is_same_chat(tokenizer: Tokenizer, reference: TokenizersBackend, messages: Messages) -> bool:
    rendered = _rendered(tokenizer, messages)
    try:
        expected = reference.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    except Exception:  # no template, or one that refuses these roles; as a program, it can raise anything
        return isinstance(rendered, RequestError)
    if rendered != expected:
        return False
    # In transformers, the name of a control token in a message becomes that token. In a bundle it stays text.
    assert isinstance(rendered, str)
    ids = (
        tokenizer.encode(rendered, False)
        if tokenizer.names_control_token(messages)
        else tokenizer.encode_chat(messages)
    )
    return ids == list(reference.encode(rendered, add_special_tokens=False, verbose=False))


def _rendered(tokenizer: Tokenizer, messages: Messages) -> str | RequestError:
    try:
        return tokenizer.chat_template.render(messages)
    except RequestError as error:
        return error
