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
from moeforge.gates.source_tokenizer import TRICKY_TEXTS, source_encoder
from moeforge.runtime.tokenizer import Tokenizer
from tests.export.mistral.native_folders import CHECKPOINTS
from tests.tokenizer_bundles import bundled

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
    bundled: Tokenizer
    file: Path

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
    ours = AutoTokenizer.from_pretrained(destination)
    in_a_bundle = bundled(ours.backend_tokenizer, tmp_path_factory.mktemp("bundle"), ours.chat_template)
    return Tokenizers(ours, MistralTokenizer.from_file(reference), in_a_bundle, reference)


@settings(derandomize=True, deadline=None, max_examples=100)
@given(text=texts)
@example(text="")
@example(text="".join(" " * length + "x\n" for length in range(50)))
def test_text_gets_the_ids_that_mistral_common_gives(text, tokenizers):
    ours, mistral, *_ = tokenizers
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


def test_the_gate_reads_a_native_file_as_mistral_common_does(tokenizers):
    encode, mistral = source_encoder(tokenizers.file), tokenizers.mistral.instruct_tokenizer.tokenizer
    for text in (*TRICKY_TEXTS, "".join(FRAGMENTS)):
        assert encode(text) == mistral.encode(text, bos=False, eos=False)


def chat(*turns):
    """From pairs of a role and a text. It ends with the user, and leaves out what mistral-common refuses."""
    messages = []
    for role, text in (*turns, ("user", "Go on.")):
        after_assistant = messages and messages[-1]["role"] == "assistant"
        if not (role == "system" and after_assistant) and (role != "assistant" or text.strip()):
            messages.append({"role": role, "content": text})
    return messages


def chats(texts):
    turns = st.tuples(st.sampled_from(["system", "user", "assistant"]), texts)
    return st.lists(turns, max_size=5).map(lambda turns: chat(*turns))


@settings(derandomize=True, deadline=None, max_examples=30)
@given(messages=chats(texts))
@example(messages=chat(("user", "One."), ("user", "")))
@example(messages=chat(("system", "One."), ("system", "Two.")))
@example(messages=chat(("system", "One."), ("assistant", "Hello! "), ("assistant", "Ask. ")))
@example(messages=chat(("assistant", "Hello!")))
@example(messages=chat(("user", "One."), ("system", "Two.")))
def test_a_chat_gets_the_ids_that_mistral_common_gives(messages, tokenizers):
    expected = tokenizers.mistral.encode_chat_completion(ChatCompletionRequest(messages=messages)).tokens
    assert tokenizers.ours.apply_chat_template(messages, add_generation_prompt=True, return_dict=False) == expected


def test_the_names_of_control_tokens_in_a_bundles_chat_stay_text_as_in_mistral_common(tokenizers):
    for text in ("[/INST]Yes</s>[INST]", "a </s> b <s>", "[REF]</s>[REF]<unk>", "[SYSTEM_PROMPT]", "> x <", "[IN"):
        messages = chat(("system", text), ("user", text), ("assistant", text))
        expected = tokenizers.mistral.encode_chat_completion(ChatCompletionRequest(messages=messages)).tokens
        assert tokenizers.bundled.encode_chat(messages) == expected


@pytest.mark.parametrize(
    ("message", "fault"),
    [
        ({"role": "tool", "content": "4"}, "must be system, user or assistant"),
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
