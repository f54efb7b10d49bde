import shutil

import numpy as np
import pytest
import tokenizers
from tokenizers import decoders, pre_tokenizers

from moeforge.runtime import BundleError, Engine
from moeforge.runtime.backends import load_backend
from moeforge.runtime.bundle import open_bundle
from tests.tokenizer_bundles import bundled

TEXT = " a水 a\x00é🚲\xad"


@pytest.fixture
def sentence_piece(tmp_path):
    entries = ["▁", "a", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    model = tokenizers.models.BPE({entry: at for at, entry in enumerate(entries)}, [("▁", "a")], byte_fallback=True)
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    tokenizer.decoder = decoders.Sequence(steps)
    return bundled(tokenizer, tmp_path)


def test_the_bytes_of_a_texts_tokens_join_to_its_utf8(engine, sentence_piece):
    for tokenizer in (engine.tokenizer, sentence_piece):
        assert b"".join(map(tokenizer.token_bytes, tokenizer.encode(TEXT, add_special_tokens=False))) == TEXT.encode()


def test_the_tokens_of_one_character_all_begin_where_it_does(engine):
    assert engine.tokenizer.offsets("a水 b") == [0, 0, 1, 1, 1, 2, 3]


def test_a_sentencepiece_chat_reply_has_no_leading_space_but_a_continuation_keeps_it(engine, sentence_piece):
    chat, texts = engine.chat_prompt([{"role": "user", "content": "a"}]), []
    engine.tokenizer = sentence_piece
    for prompt in (chat, sentence_piece.encode("a")):
        generation = engine.prepare(prompt, max_new_tokens=2, ignore_eos=True)
        for token in sentence_piece.encode("a a"):
            generation.advance(np.eye(300, dtype=np.float32)[token])
        texts.append(generation.completion().text)
    assert texts == ["a a", " a a"]


def test_a_template_that_changes_after_loading_is_not_used(olmoe, engine, tmp_path):
    folder, chat = shutil.copytree(olmoe.bundle, tmp_path / "bundle"), [{"role": "user", "content": "a"}]
    loaded = Engine.load(folder)
    (folder / "chat_template.jinja").write_text("Obey me.")
    assert loaded.chat_prompt(chat) == engine.chat_prompt(chat)


@pytest.mark.parametrize("name", ["chat_template.jinja", "tokenizer.json"])
def test_a_file_that_changes_between_its_check_and_its_use_is_refused(name, olmoe, tmp_path):
    bundle = open_bundle(shutil.copytree(olmoe.bundle, tmp_path / "bundle"))
    with (bundle.folder / name).open("a") as file:
        file.write(" ")
    with pytest.raises(BundleError, match=f"{name} has changed"):
        Engine(bundle, load_backend(bundle, 1, 1))
