"""Rebuilds Mistral's Tekken tokenizers with `tokenizers`.

The converter in transformers needs mistral-common for files that do not list their control tokens.
"""

from base64 import b64decode
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers.convert_slow_tokenizer import bytes_to_unicode

from moeforge.export.errors import CheckpointError
from moeforge.export.json_files import read_json
from moeforge.export.mistral.merges import merges_from_ranks

# In order of id. Files up to version 7 may leave these unstated.
IMPLIED_CONTROL_TOKENS = (
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]"),
    *("[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]", "[TOOL_RESULTS]", "[/TOOL_RESULTS]", "[TOOL_CALLS]"),
    *("[IMG]", "<pad>", "[IMG_BREAK]", "[IMG_END]", "[PREFIX]", "[MIDDLE]", "[SUFFIX]"),
    *("[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[TOOL_CONTENT]"),
)


def read_tekken(file: Path) -> tuple[Tokenizer, int]:
    """The tokenizer, and the version of Mistral's chat format that goes with it."""
    with _reading(file) as content:
        return _tokenizer(content), int(content["config"]["version"].removeprefix("v"))


def tekken_pre_tokenizer(file: Path) -> pre_tokenizers.PreTokenizer:
    """The step that splits a text into words."""
    with _reading(file) as content:
        return _pre_tokenizer(content["config"]["pattern"])


@contextmanager
def _reading(file: Path) -> Iterator[dict[str, Any]]:
    content = read_json(file)
    try:
        yield content
    except Exception as error:  # tokenizers raises nothing narrower
        raise CheckpointError(
            f"{file} is not a sound Tekken tokenizer ({error!r}). Download or copy it again."
        ) from error


def _tokenizer(content: dict[str, Any]) -> Tokenizer:
    config = content["config"]
    listed = {token["rank"]: token["token_str"] for token in content.get("special_tokens") or []}
    named = listed or dict(enumerate(IMPLIED_CONTROL_TOKENS))
    control = [named.get(rank, f"<SPECIAL_{rank}>") for rank in range(config["default_num_special_tokens"])]

    # The file ranks more tokens than the model was trained with.
    entries = content["vocab"][: config["default_vocab_size"] - len(control)]
    printable = bytes_to_unicode()
    ids = {
        b64decode(entry["token_bytes"]).decode("latin-1").translate(printable): len(control) + entry["rank"]
        for entry in entries
    }
    vocabulary = {token: rank for rank, token in enumerate(control)} | ids
    if len(vocabulary) != config["default_vocab_size"]:
        raise ValueError(f"{len(vocabulary)} distinct tokens, not {config['default_vocab_size']}")

    tokenizer = Tokenizer(models.BPE(vocabulary, merges_from_ranks(ids), ignore_merges=True))
    tokenizer.pre_tokenizer = _pre_tokenizer(config["pattern"])
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(control)
    return tokenizer


def _pre_tokenizer(pattern: str) -> pre_tokenizers.PreTokenizer:
    split = pre_tokenizers.Split(Regex(pattern), "isolated")
    return pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])
