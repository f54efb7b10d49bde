import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from moeforge.runtime.text_stream import TextStream


def decode_bytes(tokens):
    return b"".join(tokens).decode(errors="replace")


def stream(tokens, stops=(), decode=decode_bytes, prompt=()):
    text, pieces = TextStream(decode, prompt, stops), []
    for token in tokens:
        pieces.append(text.push(token))
        if text.stopped:
            break
    return [*pieces, text.flush()]


def split_bytes(text, size):
    data = text.encode()
    return [data[at : at + size] for at in range(0, len(data), size)]


@given(st.text("aé水🚲 "), st.integers(1, 5))
def test_no_piece_splits_a_character(text, size):
    pieces = stream(split_bytes(text, size))
    assert "".join(pieces) == text


@given(st.lists(st.binary(min_size=1, max_size=3)))
def test_invalid_bytes_come_out_as_one_decoding_of_them_all_would_give(tokens):
    assert "".join(stream(tokens)) == decode_bytes(tokens)


@given(st.text("ab水"), st.text("ab水", min_size=1, max_size=3), st.integers(1, 5))
def test_nothing_from_a_stop_string_onwards_is_released(text, stop, size):
    assert "".join(stream(split_bytes(text, size), [stop])) == text.partition(stop)[0]


def test_text_is_held_back_only_while_it_may_become_a_stop_string():
    assert stream([b"one", b" ST", b"AR", b"T"], ["STOP"]) == ["one", " ", "STAR", "T", ""]


def test_the_space_before_the_first_word_survives_a_sentencepiece_decoder():
    decoder = tokenizers.decoders.Metaspace()
    pieces = stream(["▁blue", "▁sky"], decode=lambda tokens: decoder.decode(list(tokens)), prompt=["▁A"])
    assert "".join(pieces) == " blue sky"


@given(st.lists(st.sampled_from([b"\xff", b"\xe6", b"\xb0", b"\xb4\xe6", b"\xf0\x9f", b"\x9a", b""]), min_size=40))
def test_a_long_run_without_a_whole_character_at_its_end_comes_out_as_one_decoding_would_give(tokens):
    assert "".join(stream(tokens)) == decode_bytes(tokens)


@pytest.mark.parametrize("token", [b"", b"\xff", "\N{REPLACEMENT CHARACTER}".encode(), b"\xb0\xb4\xe6"])
def test_decoding_takes_a_bounded_effort_for_each_token_even_if_none_gives_text(token):
    lengths = []
    pieces = stream([token] * 8000, decode=lambda tokens: lengths.append(len(tokens)) or decode_bytes(tokens))
    assert "".join(pieces) == decode_bytes([token] * 8000)
    assert sum(lengths) < 8000 * 60
