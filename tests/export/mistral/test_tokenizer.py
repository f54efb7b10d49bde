"""Compares with mistral-common, on the real tokenizer files in its wheel."""

import json
import os
import shutil
from pathlib import Path
from typing import NamedTuple

import mistral_common
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from jinja2 import TemplateError
from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.tokens.tokenizers.base import SpecialTokens
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from moeforge.export.errors import CheckpointError
from moeforge.export.mistral.convert import convert
from tests.export.mistral.native_folders import CHECKPOINTS

DATA = Path(mistral_common.__file__).parent / "data"
RELEASED = {
    "v1": ("tokenizer.model.v1", "tokenizer.model"),
    "v2": ("mistral_instruct_tokenizer_240216.model.v2", "tokenizer.model.v2"),
    "v3": ("mistral_instruct_tokenizer_240323.model.v3", "tokenizer.model.v3"),
    "v7": ("mistral_instruct_tokenizer_241114.model.v7", "tokenizer.model.v7"),
    "tekken-v3": ("tekken_240718.json", "tekken.json"),
}

FRAGMENTS = [
    " ",
    "  ",
    " " * 15,
    "\n",
    "\r\n",
    "\t",
    "▁",
    "the",
    " Hello",
    "ing",
    "aaa",
    "====",
    "2024",
    "'s",
]
FRAGMENTS += ["é", "e\u0301", "日本語", "Привет", "🙂", "[REF]", "[REFERENCE_DOC_12]", "def f(x):"]
texts = st.lists(st.sampled_from(FRAGMENTS) | st.characters(codec="utf-8"), max_size=20).map("".join)


class Tokenizers(NamedTuple):
    ours: PreTrainedTokenizerFast
    mistral: MistralTokenizer

    def __repr__(self):  # Hypothesis would print every control token
        return "Tokenizers()"


def small_tekken(version):
    """The wheel has no Tekken file that lists its control tokens, so one is cut from an early file."""
    content = json.loads((DATA / "tekken_240718.json").read_bytes())
    sizes = {"default_vocab_size": 3000, "default_num_special_tokens": 100}
    named = list(dict.fromkeys(["<unk>", "<s>", "</s>", *sorted(token.value for token in SpecialTokens)]))
    return {
        "config": content["config"] | sizes | {"version": version},
        "vocab": content["vocab"][:4000],
        "special_tokens": [{"rank": i, "token_str": token, "is_control": True} for i, token in enumerate(named)],
    }


@pytest.fixture(scope="module", params=[*RELEASED, "tekken-v7", "tekken-v13"])
def tokenizers(request, tmp_path_factory):
    source, destination = tmp_path_factory.mktemp("native"), tmp_path_factory.mktemp("converted")
    shutil.copytree(CHECKPOINTS / "dense_window", source, dirs_exist_ok=True)
    if request.param in RELEASED:
        original, name = RELEASED[request.param]
        shutil.copyfile(DATA / original, source / name)
        reference = DATA / original
    else:
        reference = source / "tekken.json"
        reference.write_text(json.dumps(small_tekken(request.param.removeprefix("tekken-"))))
    convert(source, destination)
    return Tokenizers(AutoTokenizer.from_pretrained(destination), MistralTokenizer.from_file(reference))


@settings(derandomize=True, deadline=None, max_examples=100)
@given(text=texts)
@example(text="")
@example(text="".join(" " * length + "x\n" for length in range(50)))
def test_text_gets_the_ids_that_mistral_common_gives(text, tokenizers):
    ours, mistral = tokenizers
    ids = mistral.instruct_tokenizer.tokenizer.encode(text, bos=True, eos=False)
    assert ours.encode(text) == ids
    assert ours.decode(ids, skip_special_tokens=True) == mistral.decode(ids)


def test_control_tokens_keep_their_ids(tokenizers):
    ours, mistral = tokenizers.ours, tokenizers.mistral.instruct_tokenizer.tokenizer
    assert (len(ours), ours.bos_token_id, ours.eos_token_id) == (
        mistral.n_words,
        mistral.bos_id,
        mistral.eos_id,
    )
    ids = sorted(mistral.special_ids)
    assert ours.encode("".join(map(mistral.id_to_piece, ids)), add_special_tokens=False) == ids


def test_the_name_of_a_control_token_can_be_encoded_as_text(tokenizers):
    ours, mistral = tokenizers.ours, tokenizers.mistral.instruct_tokenizer.tokenizer
    text = "say [INST] and </s>"
    assert ours.encode(text, split_special_tokens=True) == mistral.encode(text, bos=True, eos=False)


@settings(derandomize=True, deadline=None, max_examples=25)
@given(system=st.none() | texts, turns=st.lists(texts.filter(str.strip), min_size=1, max_size=5))
def test_a_chat_gets_the_ids_that_mistral_common_gives(system, turns, tokenizers):
    ours, mistral = tokenizers
    messages = [] if system is None else [{"role": "system", "content": system}]
    messages += [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(turns)]
    if messages[-1]["role"] == "assistant":
        messages.pop()
    expected = mistral.encode_chat_completion(ChatCompletionRequest(messages=messages)).tokens
    assert ours.apply_chat_template(messages, add_generation_prompt=True, return_dict=False) == expected


@pytest.mark.parametrize(
    ("message", "fault"),
    [
        ({"role": "user", "content": "again"}, "must take turns"),
        ({"role": "assistant", "content": "", "tool_calls": [{"id": "1"}]}, "does not support tools"),
        ({"role": "assistant", "content": [{"type": "text", "text": "hi"}]}, "must be a string"),
    ],
)
def test_the_template_refuses_a_chat_that_it_would_get_wrong(message, fault, tokenizers):
    with pytest.raises(TemplateError, match=fault):
        tokenizers.ours.apply_chat_template([{"role": "user", "content": "hi"}, message])


def test_a_chat_format_newer_than_the_template_gets_none(native, converted):
    source = native("dense_window")
    (source / "tekken.json").write_text(json.dumps(small_tekken("v15")))
    assert AutoTokenizer.from_pretrained(converted(source)).chat_template is None


@pytest.mark.parametrize("kept", [0, 1001])
@pytest.mark.parametrize("version", ["v3", "tekken-v3"])
def test_a_truncated_tokenizer_is_named(version, kept, native, converted):
    original, name = RELEASED[version]
    file = shutil.copyfile(DATA / original, native("dense_window") / name)
    os.truncate(file, kept)
    with pytest.raises(CheckpointError, match=f"{name} is (truncated|not valid JSON)"):
        converted(file.parent)


def test_a_tekken_file_with_too_few_tokens_is_refused(native, converted):
    source = native("dense_window")
    (source / "tekken.json").write_text(json.dumps(small_tekken("v7") | {"vocab": []}))
    with pytest.raises(CheckpointError, match=r"tekken\.json is not a sound .*100 distinct tokens, not 3000"):
        converted(source)


def test_two_versions_of_a_tokenizer_are_not_guessed_between(native, converted):
    source = native("dense_window")
    for name in ("tokenizer.model.v1", "tokenizer.model.v3"):
        (source / name).touch()
    with pytest.raises(CheckpointError, match="several tokenizers"):
        converted(source)
