import re
import sys

import pytest

from moeforge.engines import targets
from moeforge.pipeline import doctor, target_tests
from moeforge.runtime import gpu


def rows(output):
    return dict(re.split(r"  +", line, maxsplit=1) for line in output.splitlines() if line)


def on_machine(monkeypatch, card, **versions):
    def require_gpu():
        if card is None:
            raise gpu.NoGpuError("this machine has no NVIDIA driver")
        return card

    for module in (doctor, gpu):
        monkeypatch.setattr(module, "require_gpu", require_gpu)
    for module in (doctor, targets):
        monkeypatch.setattr(module, "installed", lambda name: versions.get(name, "none" if "onnx" in name else "99.0"))


def test_without_a_gpu_it_says_what_builds_and_how_to_get_the_rest(moeforge, monkeypatch):
    on_machine(monkeypatch, None, ray="none")
    result = moeforge("doctor")
    found = rows(result.stdout)
    assert result.returncode == 0
    assert "driver 580" in found["Driver"]
    assert "pip install '.[ray]'" in found["ray"]
    assert (found["cpu"], found["auto"]) == ("builds and runs here", "picks cpu")
    assert "another machine's GPU" in next(verdict for names, verdict in found.items() if "sm89" in names)


def test_it_names_the_library_that_this_gpu_lacks(moeforge, monkeypatch):
    on_machine(monkeypatch, gpu.Gpu("H100", 90, 80 * 10**9, "card", cuda=13020), tensorrt="none")
    found = rows(moeforge("doctor").stdout)
    assert (found["GPU"], found["Driver"]) == ("H100 (sm90), 80.0 GB", "up to CUDA 13.2")
    assert "pip install 'tensorrt>=10.15'" in found["sm90"]


def test_it_notices_both_wheels_of_onnx_runtime(moeforge, monkeypatch):
    on_machine(monkeypatch, None, **{"onnxruntime": "1.32", "onnxruntime-gpu": "1.32"})
    assert "Uninstall both" in rows(moeforge("doctor").stdout)["onnxruntime"]


def test_a_target_whose_process_dies_is_reported_and_the_others_are_still_tried(moeforge, monkeypatch):
    dies = "import os, sys; print('no kernel for', sys.argv[4], file=sys.stderr, flush=True); os.kill(os.getpid(), 9)"
    monkeypatch.setattr(target_tests, "MOEFORGE", (sys.executable, "-c", dies))
    monkeypatch.setattr(doctor, "usable_targets", lambda: ["sm89", "triton"])
    result = moeforge("doctor", "--gpu-test")
    assert result.returncode == 2
    for target in ("sm89", "triton"):
        assert f"{target}: FAILED. `build` ended with status -9:\n    no kernel for {target}\n" in result.stdout


@pytest.mark.thorough
def test_the_gpu_test_builds_gates_and_times_each_usable_target(moeforge, monkeypatch):
    on_machine(monkeypatch, None)
    result = moeforge("doctor", "--gpu-test")
    assert result.returncode == 0
    assert re.search(r"\ncpu: int8, gate: passed.* decode [\d,]+; decode of 4 rows [\d,]+\n$", result.stdout)
