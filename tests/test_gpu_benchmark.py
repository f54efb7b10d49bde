"""The GPU benchmark's own code, on a tiny model. Its figures here mean nothing."""

import math

import pytest

pytest.importorskip("triton")

from benchmarks.gpu import compare
from benchmarks.gpu_cases import Case, Method
from benchmarks.gpu_ceilings import Ceilings, measure_ceilings
from benchmarks.random_checkpoint import OLMOE
from moeforge.export.config import read_architecture
from moeforge.runtime.triton.operators import OPERATORS
from tests.tiny_models import FAMILIES, SIZES
from tests.triton_ops.tensors import DEVICE, on_any_device

pytestmark = on_any_device

TINY = OLMOE | SIZES | FAMILIES["olmoe"] | {"num_hidden_layers": 1, "num_experts": 4, "num_experts_per_tok": 2}
BRIEF = Method([Case(1, 2, steps=2), Case(1, 5)], ("bf16", "int4"), checked_positions=2, warm_ups=0, repeats=1)


def test_the_ceilings_of_olmoe_are_those_worked_out_by_hand():
    spec = read_architecture(OLMOE | {"num_hidden_layers": 16}, "olmoe").spec
    h100 = Ceilings(3e12, 8e14)
    assert h100.tokens_per_second(spec, "bf16", 1, 1, past=0) == pytest.approx(3e12 / 2.358e9, rel=0.001)
    assert h100.tokens_per_second(spec, "bf16", 1, 512, past=0) == pytest.approx(
        512 * 3e12 / (13.70e9 - 56 * 12.58e6), rel=0.001
    )
    assert h100.tokens_per_second(spec, "bf16", 1, 4096, past=0) == pytest.approx(
        8e14 / (2.152e9 + 0.2685e9 - 0.1093e9), rel=0.001
    )
    assert h100.tokens_per_second(spec, "int4", 1, 1, past=0) == pytest.approx(3e12 / (0.453e9 + 0.397e9), rel=0.001)


def test_with_no_time_to_compile_the_table_is_still_whole_and_says_so(capsys):
    assert compare(TINY, BRIEF, measure_ceilings(DEVICE, 64), deadline=0)
    output, log = capsys.readouterr()
    assert output.count("| pass |") == 4
    assert output.count("| grouped_mm, NOT compiled |") == 6
    assert log.count("no time was left") == 3


@pytest.mark.thorough
def test_transformers_compiles_in_every_way(capsys):
    method = Method([*BRIEF.cases, Case(3, 2, steps=2)], ("bf16",), checked_positions=2, warm_ups=1, repeats=1)
    assert compare(TINY, method, measure_ceilings(DEVICE, 64), deadline=math.inf)
    assert capsys.readouterr().err.count("_mm, compiled: ") == 4


@pytest.mark.thorough
def test_wrong_logits_are_not_timed(monkeypatch, capsys):
    block = OPERATORS["SparseBlock"]
    monkeypatch.setitem(OPERATORS, "SparseBlock", lambda half, **given: block(half, **given | {"renormalize": True}))
    assert not compare(TINY, BRIEF, Ceilings(1, 1), deadline=0)
    output = capsys.readouterr().out
    assert "FAIL" in output
    assert "Tokens/s" not in output
