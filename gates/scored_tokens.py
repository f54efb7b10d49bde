"""Which tokens of a text count towards quality: those that the model itself would write."""

from collections.abc import Collection

from moeforge.gates.texts import Text
from moeforge.runtime.senders import common_length
from moeforge.runtime.tokenizer import Tokenizer


def scored_tokens(text: Text, tokens: list[int], tokenizer: Tokenizer, end_tokens: Collection[int]) -> list[bool]:
    """All of a plain text, a prompt's completion, or a chat's assistant turns, each with the token that ends it."""
    if isinstance(text.content, str):
        given = common_length(tokenizer.encode(text.content[: text.prompt]), tokens) if text.prompt else 0
        return [at >= given for at in range(len(tokens))]
    scored, messages = [False] * len(tokens), text.content
    for index, message in enumerate(messages):
        if index >= text.prompt and message["role"] == "assistant":
            # A template may put anything around a turn. The turn is what changes when its content does.
            content = message["content"].strip()
            other = next(digit for digit in "012" if digit not in (content[:1], content[-1:]))
            changed = tokenizer.encode_chat([*messages[:index], message | {"content": other}, *messages[index + 1 :]])
            start = common_length(tokens, changed)
            end = len(tokens) - common_length(tokens[start:][::-1], changed[start:][::-1])
            end += end < len(tokens) and tokens[end] in end_tokens
            scored[start:end] = [True] * (end - start)
    return scored
