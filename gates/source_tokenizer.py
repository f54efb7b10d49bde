"""Tokenises with a checkpoint's own file, through neither transformers nor moeforge's converters."""

import json
from base64 import b64decode
from collections.abc import Callable
from pathlib import Path

import sentencepiece
import tokenizers

from moeforge.gates.errors import GateInputError

Encode = Callable[[str], list[int]]

# Beside ordinary prose, these tell apart the ways in which tokenizers split and normalise a text.
TRICKY_TEXTS = (
    "Steps:\n\n1. Boil\n\n  22. Stir  333 times",
    " leading space",
    "  two spaces,\ttab, and a trailing one ",
    "\n\nline\r\nends \n \n" + " " * 19 + "indented",
    "1234567890 3.14159 1,000,000 x2y ½ ٣",
    "I'LL say: we've 'The' CamelCase HTTPServer a/b //\n/ ====>",
    "e\u0301 é ﬁ \uff21 \u00a0 İß ▁ 日本語 Привет नमस्ते 🙂👩\u200d🚀",
)


def source_encoder(file: Path) -> Encode:
    """For a tokenizer.json, a Tekken file or a SentencePiece model. It adds no start or end token."""
    if file.suffix != ".json":
        return _sentence_piece_encoder(file)
    if file.name.startswith("tekken"):
        return _tekken_encoder(file)
    tokenizer = tokenizers.Tokenizer.from_str(file.read_text("utf-8-sig"))
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return lambda text: list(tokenizer.encode(text, add_special_tokens=False).ids)


def _sentence_piece_encoder(file: Path) -> Encode:
    try:
        encode: Encode = sentencepiece.SentencePieceProcessor(model_proto=file.read_bytes()).encode
    except RuntimeError as error:  # Llama 3 has a file of tiktoken's under this name
        raise GateInputError(f"{file} is not a SentencePiece model. Add the model's tokenizer.json.") from error
    return encode


def _tekken_encoder(file: Path) -> Encode:
    """Tekken has no list of merges: it joins whichever two neighbours form the token of lowest rank."""
    content = json.loads(file.read_bytes())
    config = content["config"]
    first = config["default_num_special_tokens"]
    entries = content["vocab"][: config["default_vocab_size"] - first]
    ids = {b64decode(entry["token_bytes"]): first + entry["rank"] for entry in entries}
    words = tokenizers.pre_tokenizers.Split(tokenizers.Regex(config["pattern"]), "isolated")

    def encode_word(word: bytes) -> list[int]:
        parts = [word] if word in ids else [word[at : at + 1] for at in range(len(word))]
        while joins := [(ids[pair], at) for at in range(len(parts) - 1) if (pair := parts[at] + parts[at + 1]) in ids]:
            _, at = min(joins)
            parts[at : at + 2] = [parts[at] + parts[at + 1]]
        return [ids[part] for part in parts]

    return lambda text: [token for word, _ in words.pre_tokenize_str(text) for token in encode_word(word.encode())]
