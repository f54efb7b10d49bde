import inspect
import shutil

import numpy as np
import pytest
from transformers import AutoModelForCausalLM

from moeforge.gates import arithmetic, imitation
from moeforge.gates.imitation import ARITHMETIC
from moeforge.pipeline import build, gate
from moeforge.runtime.cpu_backend import CpuBackend
from moeforge.runtime.manifest import read_manifest
from moeforge.runtime.scheduler import Scheduler
from tests.gates.trained import trade_with_mlp_norms
from tests.tiny_models import FAMILIES, save, tiny_model

PRECISIONS = ["fp32", "int8", "int4"]
SEEDS = [1, *(pytest.param(seed, marks=pytest.mark.thorough) for seed in range(2, 21))]
REAL_MODELS = ["granite", "HuggingFaceTB/SmolLM2-135M-Instruct"]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("family", FAMILIES)
def test_a_right_build_of_a_random_model_passes(family, precision, seed, tmp_path):
    source = save(tiny_model(family, seed), tmp_path / "source")
    bundle = build(source, output=tmp_path / "bundle", target="cpu", precision=precision)
    assert read_manifest(bundle).gate["verdict"] == "passed, but quality not judged"


def unlike_texts():
    """Five kinds of input that the probe does not hold."""
    return {
        "table": "".join(f"{row},{row * 7919 % 1013},{row * row % 97 / 8:.3f}\n" for row in range(28)),
        "repetition": "The bell rang. " * 70,
        "source": inspect.getsource(Scheduler)[:1500],
        "other scripts": (
            "오늘은 날씨가 좋아서 친구와 함께 공원에 갔습니다. "
            "ذهبنا إلى السوق في الصباح واشترينا الخبز والفاكهة. "
            "วันนี้อากาศร้อนมาก เราจึงไปว่ายน้ำที่ทะเล "
            "आज सुबह बहुत बारिश हुई, इसलिए हम घर पर ही रहे।"
        ),
        "messages": (
            "ok so the landlord FINALLY came round 😅 says the boiler is fine?? its not fine. it makes a noise like a "
            "goose\n\nlol did u film it\n\nyes!!! sent it twice. he said thats just the pipes\n\ntell him ur not "
            "paying till its fixed\n\ncant do that apparently, i looked it up. gonna call the council on monday\n\n"
            "want to stay at mine till then? sofa is free + we have soup\n\nyoure the best. be there at 7ish 🙏"
        ),
    }


@pytest.mark.thorough
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("model", REAL_MODELS)
def test_a_right_build_of_a_real_model_passes_on_any_text(model, precision, tmp_path):
    bundle = build(model, output=tmp_path / "bundle", target="cpu", precision=precision)
    print(read_manifest(bundle).gate)
    failures = []
    for name, text in unlike_texts().items():
        (tmp_path / "text.txt").write_text(text, "utf-8")
        report = gate(bundle, text=tmp_path / "text.txt")
        print(name, len(report.kl), *(check.detail for check in report.checks), sep="\n  ")
        failures += [(name, check) for check in report.checks if not check.passed]
    shutil.rmtree(bundle)
    assert not failures


def test_a_position_whose_first_draw_of_noise_is_quiet_by_chance_raises_no_alarm(olmoe, tmp_path, monkeypatch):
    to_17_bits, unchanged = ARITHMETIC["fp32"]
    redrawn = imitation._redrawn
    (tmp_path / "text.txt").write_text("The tide came in early.")
    run = CpuBackend.run

    def a_little_off(self, step):
        return {name: array * np.float32(1 + 1.5e-5 * (name == "probes")) for name, array in run(self, step).items()}

    monkeypatch.setattr(CpuBackend, "run", a_little_off)
    monkeypatch.setitem(ARITHMETIC, "fp32", (unchanged, unchanged))
    monkeypatch.setattr(imitation, "_redrawn", lambda _, draw: redrawn(to_17_bits, draw))
    assert gate(olmoe.bundle, text=tmp_path / "text.txt").passed
    monkeypatch.setattr(arithmetic, "NEAR_MISS", 1)
    assert not gate(olmoe.bundle, text=tmp_path / "text.txt").passed


@pytest.mark.thorough
def test_a_real_model_with_no_tokenizer_passes_though_random_tokens_make_it_chaotic(tmp_path):
    model = AutoModelForCausalLM.from_pretrained(REAL_MODELS[1]).requires_grad_(False)
    source = save(trade_with_mlp_norms(model), tmp_path / "source")
    recorded = read_manifest(build(source, output=tmp_path / "bundle", target="cpu", max_context=600)).gate
    assert recorded["verdict"] == "passed"
    assert recorded["mean_kl"] < 0.005
