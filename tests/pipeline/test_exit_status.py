"""Status 1 is a failed gate, and nothing else is."""

import json
import os
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from moeforge.pipeline import gating


@pytest.mark.parametrize(
    "crash", [KeyError("x"), MemoryError(), EOFError(), SystemExit(1), SystemExit("text")], ids=repr
)
def test_a_crash_exits_with_3_and_its_traceback(crash, olmoe, moeforge, monkeypatch):
    def crashing(*_):
        raise crash

    monkeypatch.setattr(gating, "open_bundle", crashing)
    result = moeforge("gate", olmoe.bundle)
    assert result.returncode == 3
    assert "in crashing" in result.stderr


def test_a_reader_that_leaves_is_no_failed_gate(olmoe):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-u", "-c", "from moeforge.pipeline.cli import main; main()", "inspect", olmoe.bundle]
    result = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, check=False)
    os.close(writer)
    assert (result.returncode, result.stderr) == (141, b"")


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_names_that_are_not_utf_8_reach_every_report(olmoe, moeforge, tmp_path):
    text, folder = tmp_path / os.fsdecode(b"caf\xe9.jsonl"), tmp_path / os.fsdecode(b"r\xe9sultat")
    text.write_text('{"text": "The tide came in."}\n{"name": "\\ud800", "text": "It went out."}\n')

    assert moeforge("gate", olmoe.bundle, "--text", text, "--report", folder).returncode == 0

    assert json.loads((folder / "report.json").read_bytes())["passed"]
    assert "caf?.jsonl, line 1" in (folder / "report.html").read_text("utf-8")
    assert ElementTree.fromstring((folder / "junit.xml").read_bytes()).find("testsuite").get("failures") == "0"
