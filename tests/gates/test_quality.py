from dataclasses import replace

import numpy as np
import pytest

from moeforge.gates.budget import DEFAULT_BUDGETS, read_budget
from moeforge.gates.errors import GateInputError
from moeforge.gates.quality import check_baseline, check_quality
from moeforge.gates.report import Quality

GOOD = Quality(0.005, [0.004, 0.006], 0.05, 0.97, 1.002, 12.0, 0.005, 0.005)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"mean_kl": 0.2}, "mean KL"),
        ({"p99_kl": 3.0}, "99th"),
        ({"top1_agreement": 0.7}, "top-1"),
        ({"perplexity_ratio": 1.3}, "perplexity"),
    ],
)
def test_the_default_budget_binds_only_a_trained_model_on_enough_text(change, named):
    budget, worse = DEFAULT_BUDGETS["int8"], replace(GOOD, **change)
    assert check_quality(GOOD, budget, 50_000, 2000).passed
    assert f"Over budget: {named}" in check_quality(worse, budget, 50_000, 2000).detail
    assert not check_quality(worse, budget, 50_000, 2000).passed
    assert check_quality(replace(worse, source_perplexity=60_000), budget, 50_000, 2000).passed
    assert check_quality(worse, budget, 50_000, 20).passed
    assert not check_quality(worse, replace(budget, set_by_user=True), 50_000, 20).passed


def test_the_paired_test_tells_half_as_much_divergence_again_from_fresh_noise():
    random = np.random.default_rng(0)
    hardness = random.lognormal(-6, 1, 2000)  # which positions are hard is the same in every run
    for _ in range(20):
        before, again = (hardness * random.exponential(size=2000) for _ in range(2))
        assert check_baseline(again, before).passed
        assert not check_baseline(again * 1.5, before).passed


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
