import pytest

from moeforge.engines import targets
from moeforge.engines.errors import BuildError
from moeforge.runtime.gpu import Gpu


@pytest.fixture
def plug_in(monkeypatch):
    def plug(capability):
        gpu = capability and Gpu("NVIDIA Test", capability, 10**10, "test")
        monkeypatch.setattr(targets, "find_gpu", lambda: gpu)

    return plug


@pytest.mark.parametrize(
    ("name", "expected"),
    {
        "T4": "sm75",
        "rtx2080ti": "sm75",
        "a100": "sm80",
        "RTX 3090": "sm86",
        "a10g": "sm86",
        "orin": "sm87",
        "sm_89": "sm89",
        "RTX 4070 Ti Super": "sm89",
        "l40s": "sm89",
        "h100": "sm90",
        "b200": "sm100",
        "thor": "sm110",
        "rtx5090": "sm120",
        "dgx-spark": "sm121",
    }.items(),
)
def test_a_gpu_name_stands_for_its_compute_capability(name, expected):
    assert targets.find_target(name).name == expected


@pytest.mark.parametrize("name", ["", "sm70", "rtx4090x", "ti"])
def test_an_unknown_target_is_refused_with_the_choices(name):
    with pytest.raises(BuildError, match=r"Choose from: auto, cpu, sm75"):
        targets.find_target(name)


@pytest.mark.parametrize(
    ("capability", "expected", "extra"),
    [(None, "cpu", ""), (70, "cpu", ""), (86, "sm86", "tensorrt-rtx"), (90, "sm90", "tensorrt"), (103, "cuda", "cuda")],
)
def test_auto_follows_the_gpu(plug_in, capability, expected, extra):
    plug_in(capability)
    assert (targets.find_target("auto").name, targets.extras()) == (expected, extra)


@pytest.mark.parametrize("capability", [None, 89])
def test_a_target_that_needs_its_own_gpu_says_so_before_it_looks_for_the_model(plug_in, moeforge, capability):
    plug_in(capability)
    result = moeforge("build", "/no/such/model", "--target", "sm89,h100")
    assert result.returncode == 2
    assert "sm90 can only be built on its own GPU" in result.stderr
    assert "--target cuda" in result.stderr


@pytest.mark.parametrize(("version", "enough"), [("none", False), ("10.9.0.34", False), ("10.15.1", True)])
def test_mainline_tensorrt_must_be_new_enough(plug_in, monkeypatch, version, enough):
    plug_in(90)
    monkeypatch.setattr(targets, "installed", lambda _: version)
    if enough:
        assert targets.find_targets("auto,h100") == [targets.TARGETS["sm90"]]
    else:
        with pytest.raises(BuildError, match="pip install 'tensorrt>=10"):
            targets.find_targets("auto")
