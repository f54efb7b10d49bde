import shutil
import subprocess
import sys
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from moeforge.runtime import BundleError, Engine, RequestError
from moeforge.runtime.backends import load_backend
from moeforge.runtime.bundle import open_bundle
from moeforge.runtime.manifest import read_manifest
from tests.bundles import forced_logits
from tests.tiny_models import random_tokens, reference_logits, tiny_tokenizer


def test_greedy_tokens_are_those_of_transformers(olmoe, engine):
    prompt = tiny_tokenizer().encode("Rain by noon")
    expected = olmoe.model.generate(torch.tensor([prompt]), max_new_tokens=20, do_sample=False, eos_token_id=None)
    (completion,) = engine.generate(["Rain by noon"], max_new_tokens=20, ignore_eos=True)
    assert completion.token_ids == expected[0, len(prompt) :].tolist()
    assert completion.text == tiny_tokenizer().decode(completion.token_ids, skip_special_tokens=True)
    assert completion.finish_reason == "length"


@pytest.mark.parametrize("length", [1, 511, 512, 513, 640])
def test_a_prompt_of_several_chunks_gives_transformers_logits(length, olmoe, engine):
    tokens = random_tokens(length)
    np.testing.assert_allclose(engine.logits(tokens), reference_logits(olmoe.model, tokens), atol=1e-3, rtol=0)


def test_a_row_gives_the_logits_of_its_prompt_alone_when_a_middle_row_finishes_first(engine):
    rows = [random_tokens(length, seed=length) for length in (30, 8, 45)]
    for tokens, logits in zip(rows, forced_logits(engine, rows, prefilled=4), strict=True):
        np.testing.assert_allclose(logits, engine.logits(tokens), atol=1e-4, rtol=0)


@settings(max_examples=25)
@given(
    lengths=st.lists(st.integers(1, 25), min_size=1, max_size=9), prefilled=st.integers(1, 8), rows=st.integers(1, 4)
)
def test_any_batch_matches_transformers_however_its_rows_move(olmoe, lengths, prefilled, rows):
    engine = Engine.load(olmoe.bundle, threads=1, max_batch=rows)
    batch = [random_tokens(length, seed) for seed, length in enumerate(lengths)]
    for tokens, logits in zip(batch, forced_logits(engine, batch, prefilled), strict=True):
        np.testing.assert_allclose(logits, reference_logits(olmoe.model, tokens), atol=1e-3, rtol=0)


def test_a_seed_gives_the_same_tokens_alone_or_in_a_batch(engine):
    sampled = {"temperature": 1.0, "top_k": 50, "top_p": 0.95, "max_new_tokens": 16, "ignore_eos": True}
    (alone,) = engine.generate(["abc"], seed=7, **sampled)
    assert engine.generate(["other words", "abc"], seed=7, **sampled)[1] == alone
    assert engine.generate(["abc"], seed=8, **sampled)[0] != alone


def test_an_end_token_stops_a_completion_unless_it_is_ignored(engine):
    sampled = {"temperature": 5.0, "seed": 1, "max_new_tokens": 600, "logit_bias": {2: 12}}
    (endless,) = engine.generate([[5]], ignore_eos=True, **sampled)
    (ended,) = engine.generate([[5]], **sampled)
    assert ended.token_ids == endless.token_ids[: endless.token_ids.index(2) + 1]
    assert (ended.finish_reason, endless.finish_reason) == ("stop", "length")


def test_a_stream_joins_to_the_completion_and_ends_before_a_stop_string(engine):
    sampled = {"temperature": 1.0, "seed": 3, "max_new_tokens": 200, "ignore_eos": True}
    text = engine.generate(["abc"], **sampled)[0].text
    assert "".join(engine.stream("abc", **sampled)) == text

    stop = next(text[at : at + 2] for at in range(20, 100) if text[at : at + 2].isalnum())
    (stopped,) = engine.generate(["abc"], stop=stop, **sampled)
    assert (stopped.text, stopped.finish_reason) == (text[: text.index(stop)], "stop")
    assert "".join(engine.stream("abc", stop=[stop], **sampled)) == stopped.text


@pytest.mark.parametrize(
    ("stop", "text", "count"),
    [
        ("<pad>", "ab", 3),
        ("b<pad>c", "a", 4),
        ("<pad>x", "abcd", 6),
        ("d</s>", "abc", 6),
        ("pad", "abcd", 6),
    ],
)
def test_a_stop_string_may_name_a_special_token_which_never_shows(stop, text, count, engine):
    generation = engine.prepare("x", stop=stop)
    for token in engine.tokenizer.encode("ab<pad>cd</s>", add_special_tokens=False):
        if not generation.finished:
            generation.advance(np.eye(300, dtype=np.float32)[token])
    completion = generation.completion()
    assert (completion.text, len(completion.token_ids), completion.finish_reason) == (text, count, "stop")


def test_finished_completions_hold_nothing_as_long_as_the_vocabulary(engine):
    def held(**settings):
        tracemalloc.start()
        generations = [engine.prepare([5], max_new_tokens=1, **settings) for _ in range(100)]
        for _ in engine.run(generations):
            pass
        arrays = tracemalloc.take_snapshot().filter_traces([tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)])
        tracemalloc.stop()
        return sum(trace.size for trace in arrays.traces)

    assert held(frequency_penalty=1) - held() < 10 * 300 * 4


def test_abandoned_streams_give_their_rows_back(engine):
    expected = engine.generate(["abc"], max_new_tokens=10)
    for _ in range(2 * engine.rows):
        next(engine.stream("xyz", max_new_tokens=600, ignore_eos=True))
    assert engine.generate(["abc"], max_new_tokens=10) == expected


def test_threads_share_an_engine(engine):
    prompts = [random_tokens(5 + seed, seed) for seed in range(12)]
    with ThreadPoolExecutor(6) as pool:
        answers = list(pool.map(lambda prompt: engine.generate([prompt], max_new_tokens=20)[0], prompts))
    assert answers == engine.generate(prompts, max_new_tokens=20)


def test_a_closed_engine_has_let_go_of_its_backend(olmoe):
    bundle = open_bundle(olmoe.bundle)
    backend = load_backend(bundle, max_rows=1, threads=1)
    engine, alive = Engine(bundle, backend), weakref.ref(backend)
    del backend
    engine.generate(["abc"], max_new_tokens=2)

    engine.close()

    assert alive() is None
    with pytest.raises(RequestError, match="closed"):
        engine.generate(["abc"])


def test_a_completion_ends_when_the_context_is_full(engine):
    (completion,) = engine.generate([random_tokens(636)], max_new_tokens=100, ignore_eos=True)
    assert (len(completion.token_ids), completion.finish_reason) == (5, "length")


def test_a_chat_prompt_has_transformers_ids(engine):
    messages = [{"role": "user", "content": "Grüße {{ 7 * 7 }}"}]
    expected = tiny_tokenizer().apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    assert engine.chat_prompt(messages) == expected


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        ([[1] * 641], {}, "641 tokens, but this bundle's context holds 640"),
        (["x" * 10**7], {}, "over 163840 characters"),
        ([[]], {}, "empty"),
        ([[300]], {}, "outside the vocabulary"),
        ([[-1]], {}, "outside the vocabulary"),
        ([1, 2], {}, "a string or a list of token ids"),
        (["\udc80"], {}, "not valid UTF-8"),
        ("abc", {}, "list of prompts"),
        (["a"], {"temperature": float("nan")}, "temperature"),
        (["a"], {"top_p": 0}, "top_p"),
        (["a"], {"top_k": 0}, "top_k"),
        (["a"], {"max_new_tokens": -1}, "max_new_tokens"),
        (["a"], {"stop": [""]}, "stop string"),
    ],
    ids=lambda value: str(value)[:20].encode("ascii", "replace").decode(),
)
def test_a_bad_request_is_refused_by_its_cause(prompts, options, message, engine):
    with pytest.raises(RequestError, match=message):
        engine.generate(prompts, **options)


def flip_a_byte(folder):
    weights = bytearray((folder / "weights.bin").read_bytes())
    weights[5000] ^= 1
    (folder / "weights.bin").write_bytes(weights)


def raise_the_version(folder):
    manifest = folder / "manifest.json"
    manifest.write_text(manifest.read_text().replace('"format_version": 1', '"format_version": 2'))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (flip_a_byte, "weights.bin has changed"),
        (lambda folder: (folder / "model.onnx").unlink(), "model.onnx is missing"),
        (lambda folder: (folder / "manifest.json").write_text("[]"), "manifest.json is damaged"),
        (raise_the_version, "format version 2"),
    ],
)
def test_a_damaged_bundle_is_refused_by_name(damage, message, olmoe, tmp_path):
    damage(shutil.copytree(olmoe.bundle, tmp_path / "bundle"))
    with pytest.raises(BundleError, match=message):
        Engine.load(tmp_path / "bundle")


@given(st.data())
def test_no_flipped_bit_changes_a_manifest_unnoticed(olmoe, tmp_path_factory, data):
    content, folder = bytearray((olmoe.bundle / "manifest.json").read_bytes()), tmp_path_factory.mktemp("flipped")
    content[data.draw(st.integers(0, len(content) - 1))] ^= 1 << data.draw(st.integers(0, 7))
    (folder / "manifest.json").write_bytes(content)
    try:
        found = read_manifest(folder)
    except BundleError as error:
        assert "manifest.json" in str(error)  # noqa: PT017
    else:  # the "e" of a number became "E", say
        assert found == read_manifest(olmoe.bundle)


def test_a_moved_bundle_generates_without_torch_or_telemetry(olmoe, engine, tmp_path, monkeypatch):
    moved = shutil.copytree(olmoe.bundle, tmp_path / "else where")
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    script = (
        "import os, sys; from moeforge.runtime import Engine\n"
        "assert 'onnxruntime' not in sys.modules and os.environ['ORT_DISABLE_TELEMETRY'] == '1'\n"
        "print(Engine.load(sys.argv[1]).generate(['abc'], max_new_tokens=5)[0].token_ids)\n"
        "assert not {'torch', 'transformers'} & sys.modules.keys()"
    )
    printed = subprocess.check_output([sys.executable, "-c", script, moved], text=True, cwd=tmp_path)
    assert printed.strip() == str(engine.generate(["abc"], max_new_tokens=5)[0].token_ids)
