import shutil
from dataclasses import replace

import pytest

from moeforge.export.families import FAMILIES, MIXTRAL
from moeforge.pipeline import GateError, build
from tests.gates.faults import FAULTS
from tests.tiny_models import save, tiny_model

PRECISIONS = ["fp32", "int8", "int4"]


def assert_caught(fault, model, precision, output, monkeypatch):
    _, plant, check_name, words = FAULTS[fault]
    plant(monkeypatch)

    with pytest.raises(GateError) as failure:
        build(model, output=output, target="cpu", precision=precision)

    check = next(check for check in failure.value.report.checks if check.name == check_name)
    print(check.detail)
    assert not check.passed
    assert all(word in check.detail for word in words), check.detail
    assert not output.exists()
    shutil.rmtree(failure.value.kept)  # gigabytes, for a real model


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("fault", FAULTS)
def test_the_default_gate_catches_and_locates_each_fault(fault, precision, tmp_path, monkeypatch):
    source = save(tiny_model(FAULTS[fault][0]), tmp_path / "source", tokenizer=fault == "wrong tokenizer")
    assert_caught(fault, source, precision, tmp_path / "bundle", monkeypatch)


def test_the_reference_does_not_share_a_familys_mistake(tmp_path, monkeypatch):
    def one_expert_too_few(config):
        spec = MIXTRAL.spec(config)
        return replace(spec, layers=tuple(replace(layer, mlp=replace(layer.mlp, top_k=1)) for layer in spec.layers))

    monkeypatch.setitem(FAMILIES, "mixtral", replace(MIXTRAL, spec=one_expert_too_few))
    with pytest.raises(GateError, match="the experts of layer 0"):
        build(save(tiny_model("mixtral"), tmp_path / "source"), output=tmp_path / "bundle", target="cpu")


@pytest.mark.thorough
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("fault", [name for name, (family, *_) in FAULTS.items() if family == "granitemoe"])
def test_it_catches_them_in_real_granite(fault, precision, tmp_path, monkeypatch):
    assert_caught(fault, "granite", precision, tmp_path / "bundle", monkeypatch)
