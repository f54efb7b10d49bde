"""A bundle and a report as format 1 was released. Never write them again: they stand for the ones that users keep."""

import json
from pathlib import Path

import numpy as np

from moeforge.engines.unpack import stored_weights
from moeforge.gates.report import read_report
from moeforge.gates.report_files import write_reports
from moeforge.runtime import Engine

DATA = Path(__file__).parent / "data" / "format-1"


def test_a_bundle_of_format_1_gives_the_logits_that_it_gave(moeforge):
    engine = Engine.load(DATA / "bundle")
    # Another processor may round a 12-bit input the other way.
    np.testing.assert_allclose(engine.logits("Format one"), np.load(DATA / "logits.npy"), atol=0.01, rtol=0)
    assert engine.chat_prompt([{"role": "user", "content": "x"}])
    assert stored_weights(DATA / "bundle")["layers.1.mlp.experts.down_proj"].read(slice(0, 128)).shape == (128, 32)
    assert "qwen2_moe, 2 layers, top 2 of 4 experts" in moeforge("inspect", DATA / "bundle").stdout


def test_a_report_of_format_1_opens_whole(tmp_path):
    write_reports(read_report(DATA / "report.json"), tmp_path)
    kept, written = (json.loads((folder / "report.json").read_bytes()) for folder in (DATA, tmp_path))
    assert {name: written[name] for name in kept} == kept
