import torch

from moeforge.runtime import Engine
from moeforge.runtime.backends import load_backend
from moeforge.runtime.bundle import open_bundle
from moeforge.runtime.throughput import decode_rate, prefill_rate
from tests.tiny_models import random_tokens


def test_a_next_turn_starts_from_the_cache_and_gives_the_tokens_of_transformers(olmoe, engine):
    opening = random_tokens(40)
    (first,) = engine.generate([opening], max_new_tokens=10, ignore_eos=True)
    # The second prompt departs inside the first answer, so the row holds positions that it must not see.
    prompt = opening + first.token_ids[:3] + random_tokens(2, seed=1)
    second = engine.prepare(prompt, max_new_tokens=10, ignore_eos=True)
    for _ in engine.run([second]):
        pass

    expected = olmoe.model.generate(torch.tensor([prompt]), max_new_tokens=10, do_sample=False, eos_token_id=None)
    assert (second.reused, second.tokens) == (43, expected[0].tolist())


def test_logits_and_timings_compute_a_prompt_that_the_cache_holds(olmoe, monkeypatch):
    bundle = open_bundle(olmoe.bundle)
    backend = load_backend(bundle, max_rows=3, threads=1)
    engine, prompt, widths, run = Engine(bundle, backend), random_tokens(40), [], backend.run
    engine.generate([prompt], max_new_tokens=1)
    monkeypatch.setattr(backend, "run", lambda step: widths.append(step.input_ids.shape[1]) or run(step))

    engine.logits(prompt)
    prefill_rate(engine, prompt)
    decode_rate(engine, [prompt, prompt], steps=1)
    engine.generate([prompt], max_new_tokens=1)

    assert widths == [40, 40, 40, 40, 1, 1]
