"""`moeforge gate` on a published bundle."""

import json
import shutil

import numpy as np
import pytest

from moeforge.gates.errors import GateInputError
from moeforge.gates.reference_cache import ReferenceCache
from moeforge.pipeline import build, gate
from moeforge.runtime import Engine
from moeforge.runtime.cpu_backend import CpuBackend
from tests.tiny_models import kl, reference_logits, save, tiny_model, tiny_tokenizer

TEXT = "The tide came in early.\nNobody had moved the boats. Über 水."


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT, "utf-8")
    return tmp_path / "text.txt"


@pytest.fixture(scope="module")
def quantized(olmoe, tmp_path_factory):
    folder = tmp_path_factory.mktemp("quantized")
    return {name: build(olmoe.source, output=folder / name, target="cpu", precision=name) for name in ("int8", "int4")}


def failed(report):
    return {check.name for check in report.checks if not check.passed}


def test_its_figures_are_those_of_a_plain_comparison(olmoe, quantized, text):
    tokens = tiny_tokenizer().encode(TEXT)
    expected, actual = reference_logits(olmoe.model, tokens), Engine.load(quantized["int4"]).logits(tokens)

    report = gate(quantized["int4"], text=text)

    prefilled = report.passages[0].prefilled  # decode rounds a little differently
    np.testing.assert_allclose(report.kl[:prefilled], kl(expected, actual)[:prefilled], rtol=0.05)
    assert report.quality.top1_agreement == pytest.approx((expected.argmax(1) == actual.argmax(1)).mean(), abs=0.04)
    low, high = report.quality.mean_kl_interval
    assert low < report.quality.mean_kl < high
    assert [sum(layer.load) for layer in report.routing] == [3 * len(tokens)] * 2


def test_a_text_measured_in_groups_gives_the_figures_of_one_pass(quantized, tmp_path, monkeypatch):
    text = tmp_path / "lines.jsonl"
    text.write_text("".join(json.dumps({"text": f"{TEXT} {number}"}) + "\n" for number in range(4)))
    whole = gate(quantized["int4"], text=text)
    monkeypatch.setattr("moeforge.gates.gate.GROUP_POSITIONS", 100)
    assert gate(quantized["int4"], text=text).quality.mean_kl == pytest.approx(whole.quality.mean_kl, rel=0.02)


def swap_experts(model):
    experts = model.model.layers[1].mlp.experts
    experts.down_proj[[0, 1]] = experts.down_proj[[1, 0]]


def shuffle_router(model):
    router = model.model.layers[1].mlp.gate.weight
    router[[0, 1]] = router[[1, 0]]


@pytest.mark.parametrize(
    ("settings", "edit", "check"),
    [
        ({}, swap_experts, "weights"),
        ({}, shuffle_router, "routing"),
        ({}, lambda model: model.model.norm.weight.mul_(1.2), "arithmetic"),
        ({"norm_topk_prob": True}, None, "arithmetic"),
        ({"num_experts_per_tok": 2}, None, "arithmetic"),
        ({"rope_theta": 1e6}, None, "arithmetic"),
        ({"clip_qkv": 1.5}, None, "arithmetic"),
    ],
)
def test_a_reference_that_differs_by_one_fault_exits_1(settings, edit, check, quantized, text, moeforge, tmp_path):
    other = tiny_model("olmoe", **settings)
    if edit:
        edit(other)
    result = moeforge("gate", quantized["int4"], "--reference", save(other, tmp_path / "other"), "--text", text)
    assert result.returncode == 1
    assert f"FAIL  {check}" in result.stdout


def test_another_chat_template_fails_the_tokenizer_check(olmoe, text, tmp_path):
    other = shutil.copytree(olmoe.source, tmp_path / "other")
    (other / "chat_template.jinja").write_text("{{ messages[-1].content }}")
    assert failed(gate(olmoe.bundle, reference=other, text=text)) == {"tokenizer"}


def test_a_reference_of_another_shape_is_bad_input(olmoe, moeforge, tmp_path):
    result = moeforge("gate", olmoe.bundle, "--reference", save(tiny_model("olmoe", num_hidden_layers=3), tmp_path))
    assert result.returncode == 2
    assert "2 layers and the reference has 3" in result.stderr


@pytest.mark.parametrize("output", ["logits", "probes", "router_logits"])
def test_nan_never_passes(output, olmoe, text, moeforge, tmp_path, monkeypatch):
    run = CpuBackend.run

    def poisoned(self, step):
        outputs = run(self, step)
        if output in outputs:
            outputs[output].flat[0] = np.nan
        return outputs

    monkeypatch.setattr(CpuBackend, "run", poisoned)
    assert moeforge("gate", olmoe.bundle, "--text", text, "--report", tmp_path / "report").returncode == 1
    assert json.loads((tmp_path / "report" / "report.json").read_text(), parse_constant=pytest.fail)["passed"] is False


def test_the_probe_crosses_a_chunk_and_uses_rows_again(olmoe, monkeypatch):
    steps, moves, run, move = [], [], CpuBackend.run, CpuBackend.move_row
    monkeypatch.setattr(CpuBackend, "run", lambda self, step: steps.append(step) or run(self, step))
    monkeypatch.setattr(CpuBackend, "move_row", lambda self, *rows: moves.append(rows) or move(self, *rows))

    assert gate(olmoe.bundle).passed

    assert any(step.input_ids.shape[1] > 1 and step.past_lengths[0] == 512 for step in steps)
    assert any(len(set(step.past_lengths)) == 4 for step in steps)
    assert sum(step.past_lengths[0] == 0 for step in steps) > 4
    assert moves


def test_the_second_gate_takes_the_source_from_the_cache(olmoe, text, monkeypatch, tmp_path):
    monkeypatch.setenv("MOEFORGE_CACHE", str(tmp_path / "cache"))
    first = gate(olmoe.bundle, text=text)
    monkeypatch.setattr(ReferenceCache, "save", lambda *_: pytest.fail("computed again"))
    assert gate(olmoe.bundle, text=text) == first


def test_a_users_budget_is_enforced(quantized, text, tmp_path):
    budget = tmp_path / "gate.toml"
    budget.write_text(
        "[int4]\nmax_mean_kl = 1e-6\n[int8]\nmax_mean_kl = 1\nmin_top1_agreement = 0.5", "utf-8-sig", newline="\r\n"
    )
    assert failed(gate(quantized["int4"], text=text, budget=budget)) == {"quality"}
    assert gate(quantized["int8"], text=text, budget=budget).passed


def test_a_baseline_fails_a_regression_but_not_a_repeat_or_an_improvement(quantized, moeforge, tmp_path):
    text = tmp_path / "long.txt"
    text.write_text(" ".join(f"Boat {number} is in." for number in range(40)))
    for name, bundle in quantized.items():
        assert moeforge("gate", bundle, "--text", text, "--report", tmp_path / name).returncode == 0

    def against(baseline, bundle):
        return failed(gate(quantized[bundle], text=text, baseline=tmp_path / baseline / "report.json"))

    assert against("int8", "int4") == {"baseline"}
    assert against("int8", "int8") == against("int4", "int8") == set()
    with pytest.raises(GateInputError, match="other tokens"):
        gate(quantized["int8"], baseline=tmp_path / "int8" / "report.json")
