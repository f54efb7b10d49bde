"""`doctor --gpu-test`: builds, gates and times a tiny model for each target that this machine can run."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from transformers import AutoModelForCausalLM, OlmoeConfig
from transformers.utils.logging import disable_progress_bar

from moeforge.runtime.manifest import read_manifest

# Each command has a process of its own, since a GPU library that fails may take its process with it.
MOEFORGE = (sys.executable, "-c", "from moeforge.pipeline.cli import main; main()")
LIMIT_SECONDS = 900
ERROR_LINES = 12


class Outcome(NamedTuple):
    target: str
    passed: bool
    detail: str


class _CommandError(Exception):
    """The message is the end of what the command printed."""


def try_targets(targets: Sequence[str]) -> Iterator[Outcome]:
    with tempfile.TemporaryDirectory() as name:
        source = Path(name, "tiny-olmoe")
        _write_tiny_model(source)
        for target in targets:
            try:
                yield Outcome(target, True, _build_and_time(source, target, Path(name, target)))
            except _CommandError as error:
                yield Outcome(target, False, str(error).replace(name, "..."))


def _build_and_time(source: Path, target: str, bundle: Path) -> str:
    _run("build", source, "--target", target, "--output", bundle, "--max-batch", "4", "--quiet")
    manifest, rates = read_manifest(bundle), json.loads(_run("bench", bundle, "--json"))
    speeds = "; ".join(f"{case} {rate['median']:,.0f}" for case, rate in rates.items())
    return f"{manifest.recipe.precision}, gate: {manifest.gate['verdict']}. Tokens/s: {speeds}"


def _run(command: str, *arguments: str | Path) -> str:
    try:
        result = subprocess.run(
            [*MOEFORGE, command, *arguments], capture_output=True, errors="replace", timeout=LIMIT_SECONDS
        )
    except subprocess.TimeoutExpired as error:
        raise _CommandError(f"`{command}` did not end in {LIMIT_SECONDS} seconds") from error
    if result.returncode:
        ending = "".join(f"\n    {line}" for line in result.stderr.splitlines()[-ERROR_LINES:])
        raise _CommandError(f"`{command}` ended with status {result.returncode}:{ending}")
    return result.stdout


def _write_tiny_model(folder: Path) -> None:
    """Its weights are large and its gains uneven. With transformers' own, a wrong kernel could still pass."""
    config = OlmoeConfig.from_dict(
        {
            "vocab_size": 512,
            "hidden_size": 128,
            "intermediate_size": 64,
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
            "num_experts": 8,
            "num_experts_per_tok": 2,
            "max_position_embeddings": 640,
            "eos_token_id": 2,
        }
    )
    model, random = AutoModelForCausalLM.from_config(config).requires_grad_(False), torch.Generator().manual_seed(0)
    for weight in model.parameters():
        if weight.ndim == 1:
            weight.uniform_(0.5, 1.5, generator=random)
        else:
            weight.normal_(0, weight.shape[-1] ** -0.5, generator=random)
    disable_progress_bar()
    model.save_pretrained(folder)
