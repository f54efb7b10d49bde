"""A checkpoint's tokenizer and end tokens, as transformers understands them."""

import codecs
import tempfile
from pathlib import Path

from transformers import AutoTokenizer, PreTrainedConfig, TokenizersBackend

from moeforge.export.errors import CheckpointError
from moeforge.export.json_files import read_json
from moeforge.export.layout import GENERATION_CONFIG, SMALL_FILES, VOCABULARY_FILES


def load_tokenizer(folder: Path, config: PreTrainedConfig) -> TokenizersBackend | None:
    if not any((folder / name).exists() for name in VOCABULARY_FILES):
        return None
    try:
        with tempfile.TemporaryDirectory() as copy:
            _copy_without_byte_order_marks(folder, Path(copy))
            tokenizer = AutoTokenizer.from_pretrained(
                copy, config=config, trust_remote_code=False, mistral_format=False
            )
    except Exception as error:  # the tokenizers library raises nothing more specific
        raise CheckpointError(
            f"{folder}: the tokenizer cannot be loaded ({str(error).strip().splitlines()[0]}). "
            "Repair its files, or remove them to work on token ids alone."
        ) from error
    if not isinstance(tokenizer, TokenizersBackend):
        raise CheckpointError(f"{folder}: {type(tokenizer).__name__} is not supported. Add a tokenizer.json.")
    return tokenizer


def _copy_without_byte_order_marks(folder: Path, copy: Path) -> None:
    """transformers refuses one in a JSON file, and would take one in a chat template for text."""
    for name in SMALL_FILES:
        if (folder / name).exists():
            (copy / name).write_bytes((folder / name).read_bytes().removeprefix(codecs.BOM_UTF8))


def end_tokens(folder: Path, config: PreTrainedConfig, tokenizer: TokenizersBackend | None) -> list[int]:
    """The ids that end a completion. Chat models often name their end of turn in the tokenizer alone."""
    generation = read_json(folder / GENERATION_CONFIG) if (folder / GENERATION_CONFIG).exists() else {}
    declared = generation.get("eos_token_id", config.eos_token_id)
    tokens = list(declared) if isinstance(declared, list) else [declared]
    if tokenizer is not None:
        tokens.append(tokenizer.eos_token_id)
    return sorted({token for token in tokens if isinstance(token, int)})
