"""Faults that only real generation meets: each is absent from short, detailed steps on four rows."""

from dataclasses import replace

import numpy as np
import pytest

from moeforge.gates import far_positions
from moeforge.pipeline import build, gate
from moeforge.runtime.cpu.backend import KernelBackend
from tests.gates.faults import GENERATION_FAULTS


@pytest.fixture(scope="module")
def check(olmoe, tmp_path_factory):
    folder = tmp_path_factory.mktemp("generation")
    (folder / "text.txt").write_text("The tide came in early, and nobody had moved the boats.")
    bundle = build(olmoe.source, output=folder / "bundle", target="cpu", max_batch=9, text=folder / "text.txt")
    return lambda: {check.name: check for check in gate(bundle, text=folder / "text.txt").checks}


@pytest.mark.parametrize("fault", GENERATION_FAULTS)
def test_the_gate_catches_and_names_each(fault, check, monkeypatch):
    plant, words = GENERATION_FAULTS[fault]
    plant(monkeypatch, KernelBackend)
    checks = check()
    assert checks["arithmetic"].passed
    assert not checks["generation"].passed
    assert words in checks["generation"].detail


def test_a_fault_in_every_step_near_the_end_of_the_context_is_caught_by_the_reference(check, monkeypatch):
    def stuck(self, step, run=KernelBackend.run):
        return run(self, replace(step, past_lengths=np.minimum(step.past_lengths, 630)))

    monkeypatch.setattr(KernelBackend, "run", stuck)
    checks = check()
    assert checks["arithmetic"].passed
    assert checks["context"].result == "failed"
    assert "the attention of layer 0" in checks["context"].detail
    assert "positions 636 to 639" in checks["context"].detail


def test_positions_that_the_time_does_not_reach_are_called_not_judged(check, monkeypatch):
    assert check()["context"].detail == "The engine is right up to position 640."
    monkeypatch.setattr(far_positions, "ENGINE_SECONDS", 0)
    monkeypatch.setattr(far_positions, "REFERENCE_SECONDS", 0)
    context = check()["context"]
    assert context.skipped
    assert "positions 512 to 640" in context.detail
    assert "in the first 1 of 2 layers" in context.detail
