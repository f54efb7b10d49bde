"""`--baseline`, and the options with which a build gates once for CI."""

import json
import shutil

import numpy as np
import pytest
import torch

from moeforge.gates.texts import probe_texts
from moeforge.pipeline import build, gate, gating
from tests.gates.trained import trained_model, with_noisy_mlps
from tests.tiny_models import save, tiny_tokenizer

STORY = probe_texts()[0].plain
OPTIONS = ("--target", "cpu", "--precision", "fp32", "--max-context", 128)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A model with its bundle and baseline, and a worse fine-tune of it."""
    folder = tmp_path_factory.mktemp("baseline")
    (folder / "story.txt").write_text(STORY, "utf-8")
    for name, model in {"good": trained_model(), "worse": with_noisy_mlps(trained_model(), 1)}.items():
        source = save(model, folder / f"{name}-source", tokenizer=True)
        options = {"precision": "fp32", "max_context": 128, "text": folder / "story.txt"}
        build(source, output=folder / name, target="cpu", report=folder / f"{name}-report", **options)
    return folder


def against(site, baseline, bundle):
    return gate(site / bundle, text=site / "story.txt", baseline=baseline).checks[-1]


def test_a_worse_fine_tune_fails_and_a_better_one_passes(site):
    worse, same, better = (
        against(site, site / f"{before}-report" / "report.json", now)
        for before, now in [("good", "worse"), ("good", "good"), ("worse", "good")]
    )
    assert [check.result for check in (worse, same, better)] == ["failed", "passed", "passed"]
    assert ["source has changed" in check.detail for check in (worse, same, better)] == [True, False, True]


def test_a_baseline_with_no_losses_still_pairs_and_shows_a_large_rise(site, tmp_path):
    report = json.loads((site / "good-report" / "report.json").read_bytes())
    added = {"source_hash", "plain_kl", "scored_hash", "loss", "samples"}
    (old := tmp_path / "old.json").write_text(json.dumps({key: report[key] for key in report.keys() - added}))
    assert [against(site, old, bundle).result for bundle in ("worse", "good")] == ["failed", "skipped"]


def say(role, content):
    return {"role": role, "content": content}


@pytest.mark.parametrize(
    ("line", "scored"),
    [
        ({"prompt": "The ferry had", "completion": " stopped."}, " stopped."),
        ({"messages": [say("user", "a"), say("assistant", "a"), say("user", "Why?"), say("assistant", "01")]}, "a01"),
        ({"prompt": [say("user", "Hi"), say("assistant", "Yes?")], "completion": [say("assistant", "Né")]}, "Né"),
    ],
    ids=["completion", "chat", "a chat's completion"],
)
def test_only_what_the_model_would_write_is_scored(line, scored, site, tmp_path):
    (tmp_path / "line.jsonl").write_text(json.dumps(line))
    tokenizer, content = tiny_tokenizer(), line.get("messages") or line["prompt"] + line["completion"]
    if isinstance(content, str):
        tokens = tokenizer.encode(content)
    else:
        tokens = tokenizer.apply_chat_template(content, add_generation_prompt=True, return_dict=False)

    report = gate(site / "good", text=tmp_path / "line.jsonl")

    positions = [at for at, loss in enumerate(report.loss) if loss is not None]
    assert tokenizer.decode([tokens[at + 1] for at in positions]) == scored
    logprobs = trained_model()(torch.tensor([tokens])).logits[0].log_softmax(-1)
    expected = [-float(logprobs[at, tokens[at + 1]]) for at in positions]
    np.testing.assert_allclose([report.loss[at] for at in positions], expected, atol=1e-3)
    assert report.quality.source_perplexity == pytest.approx(np.exp(np.mean(expected)), rel=1e-3)


def test_chats_pair_with_a_baseline_though_the_template_has_changed(site, tmp_path):
    (text := tmp_path / "chat.jsonl").write_text(json.dumps({"messages": [say("user", "Go"), say("assistant", STORY)]}))
    (tmp_path / "before.json").write_text(gate(site / "worse", text=text).as_json())
    source = shutil.copytree(site / "good-source", tmp_path / "source")
    (source / "chat_template.jinja").write_text("Today is Monday. " + (source / "chat_template.jinja").read_text())
    reports = []
    options = {"text": text, "baseline": tmp_path / "before.json", "on_report": reports.append}
    build(source, output=tmp_path / "bundle", target="cpu", precision="fp32", max_context=128, **options)
    assert (reports[0].checks[-1].name, reports[0].checks[-1].result) == ("baseline", "passed")


def test_a_build_gates_once_whether_or_not_its_bundle_is_up_to_date(site, moeforge, tmp_path, monkeypatch):
    gates, run_gate = [], gating.run_gate
    monkeypatch.setattr(gating, "run_gate", lambda *given: gates.append(1) or run_gate(*given))
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(tmp_path / "job.md"))
    options = (*OPTIONS, "--text", site / "story.txt", "--baseline", site / "good-report" / "report.json")

    def verdict(model, output):
        result = moeforge("build", site / f"{model}-source", "--output", output, *options, "--report", tmp_path / "r")
        return result.returncode, json.loads((tmp_path / "r" / "report.json").read_bytes())["verdict"]

    assert verdict("worse", tmp_path / "new") == (1, "failed")
    assert not (tmp_path / "new").exists()
    assert verdict("good", site / "good") == (0, "passed")
    assert verdict("worse", site / "worse") == (1, "failed")
    assert len(gates) == (tmp_path / "job.md").read_text().count("### Gate") == 3
