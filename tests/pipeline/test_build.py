import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from moeforge.pipeline import build, traced
from moeforge.runtime import BundleError, Engine
from tests.gates.faults import FAULTS
from tests.tiny_models import save, tiny_model

NATIVE = Path(__file__).parents[1] / "data" / "mistral"


class RebuiltError(Exception):
    pass


def would_rebuild(source, **options):
    def stop(*_):
        raise RebuiltError

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(traced, "trace", stop)
        try:
            build(source, **{"target": "cpu"} | options)
        except RebuiltError:
            return True
    return False


def test_only_a_change_of_inputs_or_damage_causes_a_rebuild(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = save(tiny_model("llama"), tmp_path / "tiny")
    bundle = build(source, target="cpu")
    assert bundle == Path("bundles/tiny-cpu-int8")

    assert not would_rebuild(source)
    assert would_rebuild(source, max_context=100)
    assert would_rebuild(source, precision="fp32", output=bundle)
    save(tiny_model("llama"), source)  # the same content, written again
    assert not would_rebuild(source)
    save(tiny_model("llama", seed=1), source)
    assert would_rebuild(source)
    save(tiny_model("llama"), source)
    (bundle / "program.json").write_bytes(b"")
    assert would_rebuild(source)


def test_a_build_with_nothing_to_do_loads_no_torch(olmoe):
    script = (
        "import sys; from moeforge.pipeline import build\n"
        "build(sys.argv[1], output=sys.argv[2], target='cpu', precision='fp32', max_batch=4)\n"
        "assert not {'torch', 'transformers', 'onnx'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", script, olmoe.source, olmoe.bundle], check=True)


def test_a_failed_gate_exits_1_and_leaves_the_previous_bundle(moeforge, tmp_path):
    source, output = save(tiny_model("granitemoe"), tmp_path / "source"), tmp_path / "out" / "bundle"
    build(source, output=output, target="cpu", precision="fp32")
    manifest = (output / "manifest.json").read_text()

    with pytest.MonkeyPatch.context() as patch:
        FAULTS["two experts swapped"][1](patch)
        result = moeforge("build", source, "--output", output, "--target", "cpu")

    kept = output.with_name("bundle.failed")
    assert (result.returncode, result.stdout) == (1, "")
    assert "expert 2" in result.stderr
    assert (Engine.load(output).bundle.folder / "manifest.json").read_text() == manifest
    assert json.loads((kept / "report.json").read_text())["verdict"] == "failed"
    with pytest.raises(BundleError, match="not a bundle"):
        Engine.load(kept)

    assert moeforge("build", source, "--output", output, "--target", "cpu").returncode == 0
    assert [folder.name for folder in output.parent.iterdir()] == ["bundle"]


@pytest.mark.parametrize("name", sorted(folder.name for folder in NATIVE.iterdir() if folder.is_dir()))
def test_a_native_checkpoint_becomes_a_gated_bundle_with_its_golden_logits(name, tmp_path):
    golden = np.load(NATIVE / name / "golden.npz")
    engine = Engine.load(build(NATIVE / name, output=tmp_path / "bundle", target="cpu", precision="fp32"))
    np.testing.assert_allclose([engine.logits(ids) for ids in golden["ids"]], golden["logits"], atol=1e-4, rtol=0)
    assert [folder.name for folder in tmp_path.iterdir()] == ["bundle"]


def test_a_model_too_large_for_the_machine_is_refused_before_any_work(olmoe, moeforge, tmp_path):
    source = shutil.copytree(olmoe.source, tmp_path / "source")
    config = json.loads((source / "config.json").read_text())
    (source / "config.json").write_text(json.dumps(config | {"intermediate_size": 2**36}))
    result = moeforge("build", source, "--output", tmp_path / "bundle", "--target", "cpu")
    assert result.returncode == 2
    assert "of disk" in result.stderr
