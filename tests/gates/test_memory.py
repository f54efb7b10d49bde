"""A gate's memory with a large vocabulary."""

import subprocess
import sys

import pytest

from moeforge.pipeline.inspecting import describe_model
from tests.tiny_models import save, tiny_model

PEAK = """
import sys
from moeforge.pipeline import build
build(sys.argv[1], output=sys.argv[2], target="cpu", precision=sys.argv[3])
print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""


@pytest.mark.thorough
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_a_build_with_qwens_vocabulary_stays_within_its_estimate(precision, tmp_path):
    model = tiny_model("qwen3_moe", vocab_size=151_936, hidden_size=32, head_dim=16, tie_word_embeddings=True)
    source = save(model, tmp_path / "source", tokenizer=True)
    command = [sys.executable, "-c", PEAK, source, tmp_path / "bundle", precision]
    kibibytes = int(subprocess.run(command, capture_output=True, check=True).stdout)
    needs = describe_model(str(source))["needs"]
    (need,) = (need for need in needs if (need["device"], need["precision"]) == ("cpu", precision))
    assert 1024 * kibibytes < need["build_ram_bytes"] < 2 * 10**9
