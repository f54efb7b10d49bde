"""What the `quality` check judges, on a tiny trained model, and what it says when it cannot."""

import json
import re
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pytest

from moeforge.engines import quantize
from moeforge.gates.budget import DEFAULT_BUDGETS, read_budget
from moeforge.gates.errors import GateInputError
from moeforge.gates.statistics import has_risen
from moeforge.gates.texts import probe_texts
from moeforge.pipeline import GateError, assembling, build, gate
from moeforge.runtime.manifest import read_manifest
from tests.gates.trained import trade_with_mlp_norms, trained_model
from tests.tiny_models import save

STORY = probe_texts()[0].plain


@pytest.fixture(scope="module")
def story(tmp_path_factory):
    (file := tmp_path_factory.mktemp("story") / "story.txt").write_text(STORY, "utf-8")
    return file


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return save(trained_model(), tmp_path_factory.mktemp("trained"), tokenizer=True)


def failure(source, folder, **options):
    """The detail of the quality check, which must be the only one to fail."""
    with pytest.raises(GateError) as failed:
        build(source, output=folder / "failing", target="cpu", max_context=128, **options)
    ((name, detail),) = [(check.name, check.detail) for check in failed.value.report.checks if not check.passed]
    assert name == "quality"
    return detail


def test_a_model_with_no_tokenizer_is_judged_on_its_own_samples(tmp_path, monkeypatch):
    source = save(trade_with_mlp_norms(trained_model()), tmp_path / "source")
    bundle = build(source, output=tmp_path / "bundle", target="cpu", max_context=128, report=tmp_path / "report")
    assert read_manifest(bundle).gate["verdict"] == "passed"
    assert read_manifest(bundle).gate["mean_kl"] < 0.001

    monkeypatch.setattr(assembling, "equalize", lambda *_: {})
    assert "Over budget: mean KL" in failure(source, tmp_path)
    with pytest.raises(GateError, match="baseline: Mean KL"):  # on the baseline's samples, or they would not pair
        build(source, output=tmp_path / "b", target="cpu", max_context=128, baseline=tmp_path / "report/report.json")


def test_int4_must_beat_plain_rounding(source, tmp_path, monkeypatch):
    bundle = build(source, output=tmp_path / "bundle", target="cpu", precision="int4", max_context=128)
    assert read_manifest(bundle).gate["verdict"] == "passed"

    monkeypatch.setattr(assembling, "calibrate", lambda *_: None)
    assert re.match(r"Over budget: KL \S+ times that of plain rounding", failure(source, tmp_path, precision="int4"))
    (tmp_path / "gate.toml").write_text("[int4]\nmax_mean_kl = 0.6")
    assert build(source, output=bundle, target="cpu", precision="int4", max_context=128, budget=tmp_path / "gate.toml")


def test_a_quantiser_that_wastes_a_third_of_its_range_fails(source, story, tmp_path, monkeypatch):
    scales = quantize.block_scales
    monkeypatch.setattr(quantize, "block_scales", lambda *given: 1.5 * scales(*given))
    assert "times that of plain rounding" in failure(source, tmp_path, text=story)


@pytest.fixture(scope="module")
def int8(source, story):
    return build(source, output=story.parent / "int8", target="cpu", max_context=128, text=story)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"max_mean_kl": 1e-7}, "mean KL"),
        ({"max_p99_kl": 1e-7}, "99th"),
        ({"min_top1_agreement": 1.01}, "top-1"),
        ({"max_perplexity_ratio": 0.9}, "perplexity"),
    ],
)
def test_each_default_ceiling_binds(change, named, int8, story, monkeypatch):
    monkeypatch.setitem(DEFAULT_BUDGETS, "int8", replace(DEFAULT_BUDGETS["int8"], **change))
    quality = gate(int8, text=story).checks[-1]
    assert (quality.result, quality.detail.startswith(f"Over budget: {named}")) == ("failed", True)


def test_a_text_too_short_to_judge_is_called_so(int8, tmp_path):
    (tmp_path / "short.txt").write_text(STORY[:60])
    assert gate(int8, text=tmp_path / "short.txt").not_judged == {
        "quality": "Not judged: the text has under 100 tokens to score."
    }


@pytest.mark.parametrize(
    ("target", "verdict", "skipped"),
    [
        ("cpu", "passed, but quality not judged", ["quality"]),
        ("cuda", "graph checked, not yet run", ["engine", "quality"]),
    ],
)
def test_what_is_not_judged_is_called_so_everywhere(
    target, verdict, skipped, olmoe, story, moeforge, tmp_path, monkeypatch
):
    monkeypatch.setattr("moeforge.pipeline.gating.own_gpu", lambda _: None)
    options = ("--target", target, "--text", story, "--report", tmp_path)
    printed = moeforge("build", olmoe.source, "--output", tmp_path / "bundle", *options).stdout

    recorded, report = read_manifest(tmp_path / "bundle").gate, json.loads((tmp_path / "report.json").read_bytes())
    assert (recorded["verdict"], list(recorded["not_judged"])) == (verdict, skipped)
    assert (report["verdict"], [each["name"] for each in report["checks"] if each.get("skipped")]) == (verdict, skipped)
    suite = ElementTree.parse(tmp_path / "junit.xml").find("testsuite")
    assert [case.get("name") for case in suite.findall("testcase[skipped]")] == skipped
    assert suite.get("skipped") == str(len(skipped))
    assert (tmp_path / "report.html").read_text("utf-8").count('class="skipped">skipped') == len(skipped)
    for name in skipped:
        assert f"| {name} | skipped | Not judged" in (tmp_path / "summary.md").read_text("utf-8")
        assert f"{name}. Not judged" in printed
        assert f"skip  {name}" in printed


def test_the_paired_test_tells_half_as_much_divergence_again_from_fresh_noise():
    random = np.random.default_rng(0)
    hardness = random.lognormal(-6, 1, 2000)  # which positions are hard is the same in every run
    for _ in range(20):
        before, again = (hardness * random.exponential(size=2000) for _ in range(2))
        assert not has_risen(again - before, 1e-6)
        assert has_risen(again * 1.5 - before, 1e-6)


def test_the_paired_test_sees_a_rise_in_a_few_blocks_and_one_beside_a_few_large_falls():
    random = np.random.default_rng(0)
    few, most = random.normal(0, 0.01, (2, 2048))
    few[:256] += 1
    most += 0.01
    most[[0, 100, 200]] -= 5
    assert has_risen(few, 1e-6)
    assert has_risen(most, 1e-6)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("[int8]\nmax_kl = 1", 'no setting "max_kl"'),
        ("[int7]\nmax_mean_kl = 1", '"int7" is not a table'),
        ("max_mean_kl = 1", '"max_mean_kl" is not a table'),
        ("[int8]\nmax_mean_kl = nan", "must be a number"),
        ("[int8]\nmax_mean_kl = '0,1'", "must be a number"),
        ("[int8]\nmin_top1_agreement = 95", "from 0 to 1"),
        ("[int8", "not valid TOML"),
    ],
)
def test_a_mistaken_budget_is_refused_not_ignored(content, message, tmp_path):
    (tmp_path / "gate.toml").write_text(content)
    with pytest.raises(GateInputError, match=message):
        read_budget(tmp_path / "gate.toml", "fp32")
