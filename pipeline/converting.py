"""`convert`: from a Mistral-native folder to a Hugging Face one, gated against the native files."""

import os
from pathlib import Path
from typing import Literal

from moeforge.export.checkpoint import open_checkpoint
from moeforge.export.layout import TOKENIZER_JSON
from moeforge.export.mistral import convert as mistral
from moeforge.export.mistral.layout import params_file, tokenizer_file, weight_files
from moeforge.gates.conversion import check_conversion, check_converted_tokenizer
from moeforge.gates.native_model import NativeModel
from moeforge.pipeline.errors import PipelineError
from moeforge.pipeline.exit_status import FailedGateError
from moeforge.pipeline.workspace import workspace_for
from moeforge.runtime.progress import Progress, no_progress


class ConversionError(FailedGateError):
    """A converted checkpoint does not compute what its native files do."""


def convert(
    input_dir: str | os.PathLike[str],
    output_dir: str | os.PathLike[str],
    *,
    model_size: Literal["7B", "22B"] | None = None,
    safe_serialization: bool = True,
    progress: Progress = no_progress,
) -> Path:
    if not Path(input_dir).is_dir():
        raise PipelineError(f"{input_dir} is not a folder. Name the folder of a Mistral-native checkpoint.")
    with workspace_for(Path(output_dir), "conversion") as workspace:
        mistral.convert(
            Path(input_dir),
            workspace.staging,
            model_size=model_size,
            safe_serialization=safe_serialization,
            progress=progress("Converting"),
        )
        gate_conversion(Path(input_dir), workspace.staging, progress)
        workspace.publish()
    return Path(output_dir)


def gate_conversion(native: Path, converted: Path, progress: Progress) -> None:
    """Raises `ConversionError` unless the two folders give the same activations, logits and token ids."""
    model = NativeModel(params_file(native), weight_files(native))
    checks = [check_conversion(model, open_checkpoint(converted), progress("Checking the conversion"))]
    if tokenizer := tokenizer_file(native):
        checks.append(check_converted_tokenizer(tokenizer, converted / TOKENIZER_JSON))
    if failures := [check.detail for check in checks if not check.passed]:
        raise ConversionError(
            f"The conversion of {native} failed its gate, so nothing was published. {' '.join(failures)} "
            "This is a fault in moeforge. Use the model's Hugging Face release meanwhile."
        )
