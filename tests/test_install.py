"""Installs as a user would, into a new environment outside the checkout."""

import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.thorough
@pytest.mark.parametrize("way", ["wheel", "git"])
def test_an_install_builds_and_runs_beside_the_users_own_modules(way, olmoe, tmp_path):
    """Of the last commit."""
    tools, home = tmp_path / "environment" / "bin", tmp_path / "my project"
    subprocess.run([sys.executable, "-m", "venv", tools.parent], check=True)
    package = f"git+{ROOT.as_uri()}"
    if way == "wheel":
        subprocess.run([tools / "pip", "wheel", "-q", "--no-deps", "--wheel-dir", tmp_path, package], check=True)
        (package,) = tmp_path.glob("*.whl")
    subprocess.run([tools / "pip", "install", "-q", "--constraint", ROOT / "constraints.txt", package], check=True)

    home.mkdir()
    for name in ("export", "runtime", "engines", "pipeline"):
        (home / f"{name}.py").write_text("raise SystemExit('imported by mistake')")
    bare = {"cwd": home, "env": {"HOME": str(tmp_path), "PYTHONPATH": str(home), "LC_ALL": "C"}, "text": True}
    command = [tools / "moeforge", "build", olmoe.source, "--target", "cpu", "--precision", "int4", "--quiet"]
    bundle = subprocess.check_output(command, **bare).strip()
    assert subprocess.check_output([tools / "moeforge", "run", bundle, "--chat", "--prompt", "Grüß dich"], **bare)
    assert "builds and runs here" in subprocess.check_output([tools / "moeforge", "doctor"], **bare)
