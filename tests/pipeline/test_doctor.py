import re

from moeforge.engines import targets
from moeforge.pipeline import doctor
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
