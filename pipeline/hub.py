"""Finds and downloads models on the Hugging Face Hub."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub
from huggingface_hub import constants
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError

from moeforge.pipeline.errors import PipelineError

TIMEOUT_SECONDS = 10


class UnreachableError(PipelineError):
    """The Hub gave no answer, or a download broke off."""


@dataclass(frozen=True)
class Listing:
    commit: str
    sizes: dict[str, int]  # of the top-level files, by name


def is_model_id(text: str) -> bool:
    return re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", text, re.ASCII) is not None


def look_up(model: str, revision: str | None) -> Listing:
    try:
        info = huggingface_hub.model_info(model, revision=revision, files_metadata=True, timeout=TIMEOUT_SECONDS)
    except Exception as error:  # connection errors belong to whichever HTTP library the Hub client uses
        raise _explained(model, error) from error
    sizes = {file.rfilename: file.size or 0 for file in info.siblings or () if "/" not in file.rfilename}
    return Listing(str(info.sha), sizes)


def download(model: str, commit: str, names: Sequence[str]) -> Path:
    """Returns the commit's folder in the Hub client's cache. Files that are there are not fetched again."""
    try:
        for name in names:
            huggingface_hub.hf_hub_download(model, name, revision=commit)
    except Exception as error:
        raise _explained(model, error) from error
    return _snapshots(model) / commit


def earlier_downloads(model: str, revision: str | None) -> list[Path]:
    """Newest first: a download by commit leaves no note of which one the branch was at."""
    return sorted(_snapshots(model).glob(revision or "*"), key=lambda folder: folder.stat().st_mtime, reverse=True)


def _snapshots(model: str) -> Path:
    return Path(constants.HF_HUB_CACHE, f"models--{model.replace('/', '--')}", "snapshots")


def _explained(model: str, error: Exception) -> PipelineError:
    if isinstance(error, GatedRepoError):
        return PipelineError(f"{model} is gated. Accept its terms on the Hub, then run `hf auth login`.")
    if isinstance(error, HfHubHTTPError) and error.response.status_code in (401, 403, 404):
        return PipelineError(
            f'"{model}" is not a folder here, and the Hub has no such model that you may read. '
            "Check the spelling, or run `hf auth login` if it is private."
        )
    cause = str(error).strip().partition("\n")[0] or type(error).__name__
    return UnreachableError(
        f"Cannot get {model} from the Hugging Face Hub ({cause.rstrip('.')}). "
        "Check the connection and try again, or name a folder that holds the checkpoint."
    )
