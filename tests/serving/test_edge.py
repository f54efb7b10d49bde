"""The edge install of the manual, in a new environment."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from moeforge.pipeline import build
from moeforge.runtime import Engine
from tests.serving.offline import ran_offline
from tests.serving.servers import in_a_process
from tests.tiny_models import save, tiny_model

ROOT = Path(__file__).parents[2]


def gather_wheels(folder):
    clone = shutil.copytree(ROOT, folder / "clone", ignore=shutil.ignore_patterns(".*", "build", "bundles", "*-info"))
    wheel = [sys.executable, "-m", "pip", "wheel", "--quiet", "--wheel-dir", folder / "wheels"]
    subprocess.run([*wheel, "--no-deps", "."], cwd=clone, check=True)
    subprocess.run([*wheel, "-r", "serving/edge.txt", "-c", "constraints.txt"], cwd=clone, check=True)
    return folder / "wheels"


@pytest.mark.thorough
def test_a_moved_bundle_runs_and_serves_with_no_torch_source_or_network(request, tmp_path):
    wheels = os.environ.get("MOEFORGE_TEST_WHEELS") or gather_wheels(tmp_path)
    if ran_offline(request, MOEFORGE_TEST_WHEELS=str(wheels)):
        return
    tools = tmp_path / "edge" / "bin"
    bare = {"env": {"PATH": str(tools), "HOME": str(tmp_path / "home")}, "cwd": tmp_path}
    subprocess.run([sys.executable, "-m", "venv", tools.parent], check=True)
    subprocess.run(
        [tools / "pip", "install", "-q", "--no-index", "--no-deps", *Path(wheels).iterdir()], check=True, **bare
    )
    installed = subprocess.check_output([tools / "pip", "list"], text=True, **bare).split()
    assert not {"torch", "transformers", "onnx"} & set(installed)

    for precision in ("fp32", "int8", "int4"):
        source = save(tiny_model("olmoe"), tmp_path / "source", tokenizer=True)
        built = build(source, output=tmp_path / "built", target="cpu", precision=precision)
        (expected,) = Engine.load(built, threads=1).generate(["Low tide"], max_new_tokens=16)
        moved = shutil.move(built, tmp_path / f"moved {precision}")
        shutil.rmtree(source)

        run = [tools / "moeforge", "run", moved, "--prompt", "Low tide", "--max-new-tokens", "16", "--threads", "1"]
        assert subprocess.check_output(run, **bare).decode() == expected.text + "\n"
        with in_a_process(moved, "--threads", "1", command=[tools / "moeforge"], **bare) as server:
            assert server.complete(prompt="Low tide", temperature=0)["choices"][0]["text"] == expected.text
    assert subprocess.run([tools / "moeforge", "run", tmp_path, "--prompt", "a"], **bare).returncode == 2
    assert subprocess.run([tools / "moeforge", "bench", moved], **bare).returncode == 0
    source = save(tiny_model("olmoe"), tmp_path / "source")
    refused = subprocess.run([tools / "moeforge", "build", source, "--target", "cpu"], capture_output=True, **bare)
    assert refused.returncode == 2
    assert b"`pip install .`" in refused.stderr
