import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
from hypothesis import settings
from transformers.utils.logging import disable_progress_bar

from moeforge.pipeline import build, cli
from moeforge.runtime import Engine
from tests.tiny_models import save, tiny_model

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
disable_progress_bar()


@pytest.fixture(scope="session", autouse=True)
def private_environment(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MOEFORGE_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.delenv("GITHUB_STEP_SUMMARY", raising=False)
        yield


@dataclass(frozen=True)
class Built:
    model: object
    source: Path
    bundle: Path


@pytest.fixture(scope="session")
def olmoe(tmp_path_factory):
    """A tiny OLMoE with a tokenizer, and its float32 bundle. Tests must not change either."""
    folder = tmp_path_factory.mktemp("olmoe")
    model = tiny_model("olmoe")
    source = save(model, folder / "source", tokenizer=True)
    return Built(model, source, build(source, output=folder / "bundle", target="cpu", precision="fp32", max_batch=4))


@pytest.fixture
def engine(olmoe):
    return Engine.load(olmoe.bundle, threads=1)


@pytest.fixture
def moeforge(monkeypatch, capsys):
    """Runs the command line in this process."""

    def run(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["moeforge", *map(str, arguments)])
        with pytest.raises(SystemExit) as ending:
            cli.main()
        return subprocess.CompletedProcess(arguments, ending.value.code, *capsys.readouterr())

    return run
