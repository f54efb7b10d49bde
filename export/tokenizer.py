"""A checkpoint's tokenizer and end tokens.

The checkpoint's own tokenizer file decides the ids. AutoTokenizer would take only the vocabulary from it, and rebuild
the other steps from a class's defaults. So transformers' generic class loads it, with its settings and chat template.
"""

import codecs
import tempfile
from pathlib import Path

import tokenizers
from tokenizers import pre_tokenizers
from transformers import AutoTokenizer, PreTrainedConfig, TokenizersBackend

from moeforge.export.config import refuse_quoted_number
from moeforge.export.errors import CheckpointError
from moeforge.export.json_files import read_json
from moeforge.export.layout import (
    BARE_VOCABULARY,
    GENERATION_CONFIG,
    SENTENCE_PIECE,
    SMALL_FILES,
    TEMPLATE_IN_JSON,
    TOKENIZER_CONFIG,
    TOKENIZER_JSON,
)
from moeforge.export.mistral.layout import tokenizer_file
from moeforge.export.mistral.tekken import tekken_pre_tokenizer
from moeforge.export.mistral.tokenizer import write_tokenizer


def _source_file(folder: Path) -> Path | None:
    """The file that the tokenizer is built from."""
    if (folder / TOKENIZER_JSON).exists():
        return folder / TOKENIZER_JSON
    return tokenizer_file(folder) or (folder / BARE_VOCABULARY if (folder / BARE_VOCABULARY).exists() else None)


def _tekken_beside(source: Path) -> Path | None:
    """Some of Mistral's releases have a tokenizer.json that splits text otherwise than the tekken.json beside it."""
    tekken = source.with_name("tekken.json")
    return tekken if source.name == TOKENIZER_JSON and tekken.exists() else None


def ids_file(folder: Path) -> Path | None:
    """The file that alone decides the ids of a text, if the checkpoint has one."""
    source = _source_file(folder)
    return None if source is None or source.name == BARE_VOCABULARY else _tekken_beside(source) or source


def load_tokenizer(folder: Path, config: PreTrainedConfig) -> TokenizersBackend | None:
    """Its `name_or_path` is the folder."""
    if (source := _source_file(folder)) is None:
        return None
    try:
        with tempfile.TemporaryDirectory() as copy:
            tokenizer = _load(source, Path(copy), config)
    except CheckpointError:
        raise
    except Exception as error:  # the tokenizers library raises nothing more specific
        raise CheckpointError(
            f"{folder}: the tokenizer cannot be loaded ({str(error).strip().splitlines()[0]}). "
            "Repair its files, or remove them to work on token ids alone."
        ) from error
    if not isinstance(tokenizer, TokenizersBackend):
        raise CheckpointError(f"{folder}: {type(tokenizer).__name__} is not supported. Add a tokenizer.json.")
    if tekken := _tekken_beside(source):
        tokenizer.backend_tokenizer.pre_tokenizer = tekken_pre_tokenizer(tekken)
    _name_unstated_roles(tokenizer, config)
    tokenizer.name_or_path = str(folder)
    return tokenizer


def _load(source: Path, copy: Path, config: PreTrainedConfig) -> object:
    folder = source.parent
    if source.name not in (TOKENIZER_JSON, SENTENCE_PIECE, BARE_VOCABULARY):
        write_tokenizer(source, copy)
    # Without byte-order marks: transformers refuses one in a JSON file, and takes one in a chat template for text.
    for name in SMALL_FILES:
        if (folder / name).exists():
            (copy / name).write_bytes((folder / name).read_bytes().removeprefix(codecs.BOM_UTF8))
    settings = read_json(folder / TOKENIZER_CONFIG) if (folder / TOKENIZER_CONFIG).exists() else {}

    if source.name == BARE_VOCABULARY:  # only the class knows how such a model's text is split
        tokenizer = AutoTokenizer.from_pretrained(copy, config=config, trust_remote_code=False, mistral_format=False)
    elif source.name == SENTENCE_PIECE:  # the file does not say whether a text has a start token; Llama's does
        tokenizer = TokenizersBackend.from_pretrained(copy, add_bos_token=settings.get("add_bos_token", True))
        _keep_leading_space(tokenizer.backend_tokenizer)
    else:
        tokenizer = TokenizersBackend.from_pretrained(copy, fix_mistral_regex=False)

    # The checkpoint's own template comes before the one that a Mistral tokenizer implies.
    if not (folder / "chat_template.jinja").exists():
        if isinstance(stated := settings.get("chat_template"), str):
            tokenizer.chat_template = stated
        elif not stated and (folder / TEMPLATE_IN_JSON).exists():
            tokenizer.chat_template = _template_in_json(folder / TEMPLATE_IN_JSON)
    return tokenizer


def _keep_leading_space(tokenizer: tokenizers.Tokenizer) -> None:
    """SentencePiece puts a space before every text. With `legacy: false`, transformers omits it before a space."""
    steps = tokenizer.pre_tokenizer
    first = steps[0] if isinstance(steps, pre_tokenizers.Sequence) else steps
    if isinstance(first, pre_tokenizers.Metaspace) and first.prepend_scheme == "first":
        # The normaliser has replaced the text's own spaces by now, so this step never finds one there already.
        space = pre_tokenizers.Metaspace(replacement=" ", prepend_scheme="first", split=False)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([space, steps])


def _template_in_json(file: Path) -> str:
    if not isinstance(template := read_json(file).get("chat_template"), str):
        raise CheckpointError(f'{file} must have a "chat_template" that is a string. Repair or remove it.')
    return template


def _name_unstated_roles(tokenizer: TokenizersBackend, config: PreTrainedConfig) -> None:
    """A tokenizer's settings may leave its start and end tokens to its class. The model's config has their ids."""
    added: dict[int, tokenizers.AddedToken] = tokenizer.added_tokens_decoder
    for role in ("bos_token", "eos_token"):
        token = getattr(config, f"{role}_id", None)
        if role not in tokenizer.init_kwargs and isinstance(token, int) and token in added and added[token].special:
            setattr(tokenizer, role, added[token].content)


def default_template(tokenizer: TokenizersBackend) -> str | None:
    """A model may have several chat templates, by name."""
    templates = tokenizer.chat_template
    template: str | None = templates.get("default") if isinstance(templates, dict) else templates
    return template


def end_tokens(folder: Path, config: PreTrainedConfig, tokenizer: TokenizersBackend | None) -> list[int]:
    """The ids that end a completion. Chat models often name their end of turn in the tokenizer alone."""
    generation = read_json(folder / GENERATION_CONFIG) if (folder / GENERATION_CONFIG).exists() else {}
    refuse_quoted_number(f"{folder / GENERATION_CONFIG}: eos_token_id", generation.get("eos_token_id"))
    declared = generation.get("eos_token_id", config.eos_token_id)
    tokens = list(declared) if isinstance(declared, list) else [declared]
    if tokenizer is not None:
        tokens.append(tokenizer.eos_token_id)
    return sorted({token for token in tokens if isinstance(token, int)})
