"""`convert`: from a Mistral-native folder to a Hugging Face one."""

import os
from pathlib import Path
from typing import Literal

from moeforge.export.mistral import convert as mistral
from moeforge.pipeline.errors import PipelineError
from moeforge.pipeline.workspace import workspace_for
from moeforge.runtime.progress import Progress, no_progress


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
        workspace.publish()
    return Path(output_dir)
