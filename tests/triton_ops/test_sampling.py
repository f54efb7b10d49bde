"""Tokens chosen on the GPU, against transformers' own filters."""

import pytest
import torch
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from moeforge.triton_ops import sampling
from moeforge.triton_ops.sampling import Draws, choose_tokens
from tests.triton_ops.tensors import DEVICE, on_any_device, placed

pytestmark = on_any_device

SAMPLES = 60 if DEVICE == "cpu" else 20000


@pytest.fixture(autouse=True)
def several_tiles(monkeypatch):
    monkeypatch.setattr(sampling, "WIDEST_TILE", 16)


def chosen(logits, temperature=0.0, top_k=None, top_p=1.0, seeds=0, positions=0):
    def column(value, dtype):
        return placed(torch.as_tensor(value, dtype=dtype).expand(len(logits)))

    draws = Draws(
        column(temperature and 1 / temperature, torch.float32),
        column(top_k or logits.shape[1], torch.int32),
        column(top_p, torch.float32),
        column(seeds, torch.int64),
        column(positions, torch.int32),
    )
    tokens = column(-7, torch.int32)
    choose_tokens(placed(logits), draws, tokens)
    assert torch.equal(draws.positions, column(positions, torch.int32) + 1)
    return tokens.cpu().long()


def test_temperature_0_takes_the_first_of_the_likeliest():
    logits = torch.randn(4, 45, generator=torch.manual_seed(0))
    logits[1, [40, 24, 9]], logits[2, 44], logits[3, :44] = 9, 9, -torch.inf
    assert chosen(logits).tolist() == [int(logits[0].argmax()), 9, 44, 44]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_logits_that_are_not_finite_give_no_token(temperature):
    logits = torch.zeros(3, 45)
    logits[0, 20], logits[1, 44], logits[2] = torch.nan, torch.inf, -torch.inf
    assert chosen(logits, temperature, top_k=3, top_p=0.5).tolist() == [-1] * 3


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"), [(0.7, None, 1.0), (1.5, 4, 1.0), (1.0, None, 0.6), (2.0, 6, 0.7)]
)
def test_draws_follow_the_distribution_that_transformers_leaves(temperature, top_k, top_p):
    logits = 2 * torch.randn(1, 45, generator=torch.manual_seed(0)) - 3
    kept = logits.double()
    for warper in (TemperatureLogitsWarper(temperature), TopKLogitsWarper(top_k or 45), TopPLogitsWarper(top_p)):
        kept = warper(None, kept)
    odds, half = kept.softmax(-1)[0], torch.arange(SAMPLES // 2)
    seeds, positions = torch.cat([2**62 + half, 0 * half]), torch.cat([0 * half, half])  # each must vary the draw
    counts = chosen(logits.expand(SAMPLES, -1), temperature, top_k, top_p, seeds, positions).bincount(minlength=45)
    assert not counts[odds == 0].any()
    assert counts[odds > 0.1].all()
    assert ((counts - SAMPLES * odds).abs() <= 4 * (SAMPLES * odds * (1 - odds)).sqrt() + 1).all()


def test_top_k_keeps_the_tokens_that_tie_with_its_last():
    logits = torch.full((24, 45), -1.0)
    logits[:, 30], logits[:, [2, 18]] = 1e-3, 0
    assert set(chosen(logits, 1.0, top_k=2, seeds=torch.arange(24)).tolist()) == {2, 18, 30}


def test_a_draw_depends_on_nothing_but_its_own_seed_position_and_logits():
    logits, seeds = torch.randn(6, 45, generator=torch.manual_seed(0)), torch.arange(6)
    assert torch.equal(chosen(logits, 1.0, seeds=seeds), chosen(logits.flip(0), 1.0, seeds=seeds.flip(0)).flip(0))
