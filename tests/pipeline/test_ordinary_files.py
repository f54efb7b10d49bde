"""Files as people really save them give the result that clean ones do."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np

from moeforge.pipeline import build, gate
from moeforge.runtime import Engine

NATIVE = Path(__file__).parents[1] / "data" / "mistral" / "moe"
TEXT = "Прилив начался в шесть.\n\n潮水六点开始上涨。\nThe tide turned at six, and the boats swung round.\n"


def as_windows_saves(text):
    return text.replace("\n", "\r\n").encode("utf-8-sig") + b"\r\n\r\n"


def untidy_copy(source, folder):
    """As links into a read-only store, like the Hub's cache, under a path with spaces and other letters."""
    store, links = shutil.copytree(source, folder / "blobs"), folder / "my models" / "модель 1"
    links.mkdir(parents=True)
    for file in store.iterdir():
        if file.suffix == ".json":
            file.write_bytes(as_windows_saves(file.read_text("utf-8")))
        elif file.suffix == ".jinja":
            file.write_bytes(as_windows_saves(file.read_text("utf-8")).rstrip())
        file.chmod(0o444)
        (links / file.name).symlink_to(os.path.relpath(file, links))
    return links


def test_an_untidy_checkpoint_builds_and_runs_in_an_ascii_locale_with_no_terminal(olmoe, engine, tmp_path):
    source, bundle = untidy_copy(olmoe.source, tmp_path), tmp_path / "bündle 1"
    command = [sys.executable, "-c", "from moeforge.pipeline.cli import main; main()"]
    ascii_only = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    settings = {"env": ascii_only, "capture_output": True, "input": TEXT.encode(), "check": False}

    options = ["--output", bundle, "--target", "cpu", "--precision", "fp32"]
    built = subprocess.run([*command, "build", source, *options], **settings)
    assert built.returncode == 0, built.stderr.decode()
    ran = subprocess.run([*command, "run", bundle, "--max-new-tokens", "8"], **settings)
    expected = engine.generate([TEXT], max_new_tokens=8)[0].text
    assert ran.stdout == f"{expected}\n".encode("ascii", "backslashreplace"), ran.stderr.decode()
    messages = [{"role": "user", "content": TEXT}]
    assert Engine.load(bundle).chat_prompt(messages) == engine.chat_prompt(messages)


def test_an_untidy_native_checkpoint_gives_its_golden_logits(tmp_path):
    golden = np.load(NATIVE / "golden.npz")
    bundle = build(untidy_copy(NATIVE, tmp_path), output=tmp_path / "bundle", target="cpu", precision="fp32")
    logits = Engine.load(bundle).logits(golden["ids"][0].tolist())
    np.testing.assert_allclose(logits, golden["logits"][0], atol=1e-4)


def test_a_gate_reads_untidy_text_and_settings_as_it_does_clean_ones(olmoe, tmp_path):
    reports = []
    for encode in (str.encode, as_windows_saves):
        (tmp_path / "text.txt").write_bytes(encode(TEXT))
        (tmp_path / "gate.toml").write_bytes(encode("# строго\n[fp32]\n\nmax_mean_kl = 0\n"))
        reports.append(gate(olmoe.bundle, text=tmp_path / "text.txt", budget=tmp_path / "gate.toml"))
    assert reports[0].input_hash == reports[1].input_hash
    assert [[check.name for check in report.checks if not check.passed] for report in reports] == [["quality"]] * 2
