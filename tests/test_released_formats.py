"""Bundles and a report as format 1 was released. Never write them again: they stand for the ones that users keep."""

import json
from pathlib import Path

import numpy as np
import pytest

from moeforge.engines.unpack import stored_weights
from moeforge.gates.report import read_report
from moeforge.gates.report_files import write_reports
from moeforge.pipeline import gate
from moeforge.pipeline.gating import load_for_gate
from moeforge.runtime import Engine
from moeforge.runtime.bundle import Bundle, hash_file, open_bundle
from moeforge.runtime.manifest import read_manifest
from moeforge.runtime.progress import no_progress
from tests.engines.gpu_bundles import without_gpu

DATA = Path(__file__).parent / "data" / "format-1"
WHOLE = ["cpu-fp32", "cpu-int8", "cuda-bf16", "cuda-int4", "triton-fp16", "triton-int8", "triton-int4"]
WITHOUT_ENGINES = ["sm89-fp16", "sm89-int8"]


def test_a_bundle_of_format_1_gives_the_logits_that_it_gave(moeforge):
    engine = Engine.load(DATA / "bundle")
    # Another processor may round a 12-bit input the other way.
    np.testing.assert_allclose(engine.logits("Format one"), np.load(DATA / "logits.npy"), atol=0.01, rtol=0)
    assert engine.chat_prompt([{"role": "user", "content": "x"}])
    assert stored_weights(DATA / "bundle")["layers.1.mlp.experts.down_proj"].read(slice(0, 128)).shape == (128, 32)
    assert "qwen2_moe, 2 layers, top 2 of 4 experts" in moeforge("inspect", DATA / "bundle").stdout


@without_gpu
@pytest.mark.parametrize("kind", [*WHOLE, *WITHOUT_ENGINES])
def test_every_kind_of_bundle_gives_the_logits_that_it_gave(kind):
    folder = DATA / "bundles" / kind
    bundle = open_bundle(folder) if kind in WHOLE else Bundle(folder, read_manifest(folder))
    kept = {name: digest for name, digest in bundle.manifest.files.items() if not name.endswith(".engine")}
    assert {name: hash_file(folder / name) for name in kept} == kept

    engine, _ = load_for_gate(bundle, no_progress)

    # Another processor may round a 16-bit input the other way.
    np.testing.assert_allclose(engine.logits("Format one"), np.load(DATA / "logits" / f"{kind}.npy"), atol=0.01, rtol=0)


@pytest.mark.parametrize("kind", WHOLE)
def test_every_kind_of_bundle_can_be_inspected(kind, moeforge):
    assert kind.replace("-", ", ") in moeforge("inspect", DATA / "bundles" / kind).stdout


@pytest.mark.parametrize("kind", WHOLE)
def test_every_kind_of_bundle_still_passes_its_gate(kind, tmp_path):
    folder = DATA / "bundles" / kind
    (tmp_path / "text.txt").write_text("Format one, again")
    reference = DATA / "sources" / read_manifest(folder).origin.model
    assert gate(folder, reference=reference, text=tmp_path / "text.txt").passed


def test_a_report_of_format_1_opens_whole(tmp_path):
    write_reports(read_report(DATA / "report.json"), tmp_path)
    kept, written = (json.loads((folder / "report.json").read_bytes()) for folder in (DATA, tmp_path))
    assert {name: written[name] for name in kept} == kept
