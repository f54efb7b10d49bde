"""Rebuilds Mistral's SentencePiece tokenizers with `tokenizers`."""

import re
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError
from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from moeforge.export.errors import CheckpointError
from moeforge.export.mistral.merges import merges_from_ranks

SPACE = "▁"


def read_sentence_piece(file: Path) -> tuple[Tokenizer, int]:
    """The tokenizer, and the version of Mistral's chat format that goes with it."""
    model = _read_model(file)

    def scores(*kinds: str) -> dict[str, float]:
        types = [model.SentencePiece.Type.Value(kind) for kind in kinds]
        return {piece.piece: piece.score for piece in model.pieces if piece.type in types}

    control, user_defined = scores("UNKNOWN", "CONTROL"), scores("USER_DEFINED")
    tokenizer = Tokenizer(
        models.BPE(
            {piece.piece: token_id for token_id, piece in enumerate(model.pieces)},
            merges_from_ranks({piece: -score for piece, score in scores("NORMAL").items()}),
            unk_token=model.trainer_spec.unk_piece,
            fuse_unk=True,
            byte_fallback=model.trainer_spec.byte_fallback,
            ignore_merges=bool(user_defined),
        )
    )
    # Text after a control token gets its own leading space, as when Mistral encodes a chat turn by turn.
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend(SPACE), normalizers.Replace(" ", SPACE)])
    if user_defined:
        # Text after these gets none, so they cannot be added tokens: they are cut out and looked up whole.
        longest_first = sorted(user_defined, key=len, reverse=True)
        tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex("|".join(map(re.escape, longest_first))), "isolated")
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    )
    tokenizer.add_special_tokens(list(control))
    # Told by the control tokens, since releases also ship later versions as plain tokenizer.model.
    return tokenizer, 7 if "[SYSTEM_PROMPT]" in control else 3 if "[INST]" in control else 1


def _read_model(file: Path) -> Any:
    try:
        model = ModelProto.FromString(file.read_bytes())
    except (DecodeError, OSError) as error:
        raise CheckpointError(f"{file} is truncated or damaged ({error}). Download or copy it again.") from error
    trainer, normalizer = model.trainer_spec, model.normalizer_spec
    if not (
        trainer.model_type == trainer.BPE
        and normalizer.add_dummy_prefix
        and not normalizer.precompiled_charsmap
        and not normalizer.remove_extra_whitespaces
        and not trainer.treat_whitespace_as_suffix
    ):
        raise CheckpointError(
            f"{file} is truncated, or is not a SentencePiece model of Mistral's kind (BPE, a leading space, "
            "no normalisation). Replace it with the model's own tokenizer."
        )
    return model
