"""Converts a native tokenizer to the files that AutoTokenizer loads."""

from pathlib import Path

from tokenizers import processors

from moeforge.export.errors import CheckpointError
from moeforge.export.mistral.chat_template import chat_template
from moeforge.export.mistral.output import write_json, write_text
from moeforge.export.mistral.sentence_piece import read_sentence_piece
from moeforge.export.mistral.tekken import read_tekken

BOS = "<s>"
ROLES = {"bos_token": BOS, "eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>"}


def write_tokenizer(file: Path, folder: Path) -> None:
    tokenizer, version = read_tekken(file) if file.suffix == ".json" else read_sentence_piece(file)
    bos_id = tokenizer.token_to_id(BOS)
    if bos_id is None:
        raise CheckpointError(f"{file} has no {BOS} token. Replace it with the model's own tokenizer.")
    tokenizer.post_processor = processors.TemplateProcessing(
        single=f"{BOS} $A", pair=f"{BOS} $A {BOS}:1 $B:1", special_tokens=[(BOS, bos_id)]
    )
    config = {
        # The one generic class that transformers 4 and 5 share. LlamaTokenizer would change the ids.
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
        **{role: token for role, token in ROLES.items() if tokenizer.token_to_id(token) is not None},
    }
    write_text(folder / "tokenizer.json", tokenizer.to_str())
    write_json(folder / "tokenizer_config.json", config)
    if template := chat_template(version):
        write_text(folder / "chat_template.jinja", template)
