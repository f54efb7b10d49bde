"""Gets from a source to an open checkpoint, downloading and converting only what is needed."""

from pathlib import Path

from moeforge.export.checkpoint import Checkpoint, open_checkpoint
from moeforge.export.config import Architecture, read_architecture
from moeforge.export.json_files import read_json
from moeforge.export.layout import CONFIG, refuse_adapter
from moeforge.export.mistral.config import hugging_face_config
from moeforge.export.mistral.convert import convert
from moeforge.pipeline.converting import gate_conversion
from moeforge.pipeline.errors import PipelineError
from moeforge.pipeline.source import Source
from moeforge.runtime.progress import Progress


def architecture_of(source: Source) -> Architecture:
    """From the config alone, so that an unsupported model is refused before its weights are downloaded."""
    refuse_adapter(source.sizes, source.model)
    if source.is_native:
        return read_architecture(hugging_face_config(source.fetch(["params.json", CONFIG])), source.model)
    if CONFIG not in source.sizes:
        raise PipelineError(
            f"{source.model} holds no {CONFIG} or params.json. "
            "Name a checkpoint in Hugging Face or Mistral-native format."
        )
    return read_architecture(read_json(source.fetch([CONFIG]) / CONFIG), f"{source.model}/{CONFIG}")


def open_source(source: Source, scratch: Path, progress: Progress) -> Checkpoint:
    """A Mistral-native source is converted into `scratch` and gated. `scratch` must outlive the checkpoint."""
    architecture_of(source)
    folder = source.fetch(source.needed_files())
    if source.is_native:
        convert(folder, scratch, progress=progress("Converting"))
        gate_conversion(folder, scratch, progress)
        folder = scratch
    return open_checkpoint(folder)
