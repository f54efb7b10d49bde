"""The runtime's tokenizer, without the rest of a bundle."""

from types import SimpleNamespace

from moeforge.runtime.bundle import Bundle, hash_file
from moeforge.runtime.tokenizer import CHAT_TEMPLATE, TOKENIZER, Tokenizer


def bundled(tokenizer, folder, template=None):
    """`tokenizer` is one of the tokenizers library."""
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / TOKENIZER))
    if template:
        (folder / CHAT_TEMPLATE).write_text(template, "utf-8")
    files = {file.name: hash_file(file) for file in folder.iterdir()}
    roles = {"bos_token": "<s>", "eos_token": "</s>"}
    return Tokenizer(Bundle(folder, SimpleNamespace(files=files, special_tokens=roles)))
