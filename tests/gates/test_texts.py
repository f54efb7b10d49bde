import pytest

from moeforge.gates.errors import GateInputError
from moeforge.gates.texts import read_texts

CHAT = [{"role": "user", "content": "Привет"}]


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_a_file_reads_the_same_however_it_was_saved(encoding, newline, tmp_path):
    plain, lines = tmp_path / "plain.txt", tmp_path / "lines.JSONL"
    plain.write_text("\nOne line\nand 水\n\n", encoding, newline=newline)
    lines.write_text(
        '{"text": "a\u2028b"}\n\n{"messages": [{"role": "user", "content": "Привет"}]}\n', encoding, newline=newline
    )
    assert [text.content for text in read_texts(plain)] == ["One line\nand 水"]
    assert [text.content for text in read_texts(lines)] == ["a\u2028b", CHAT]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "été".encode("cp1252"), "not UTF-8"),
        ("a.txt", "text".encode("utf-16"), "not UTF-8"),
        ("a.txt", b" \n", "empty"),
        ("a.txt", b"a" * 4_000_001, "larger than"),
        ("a.jsonl", b'{"text": "a"}\n{"text": "b"', "line 2 is not valid JSON"),
        ("a.jsonl", b'{"prompt": "a"}', 'line 1 needs a "text"'),
        ("a.jsonl", b'{"prompt": "a", "completion": ["b"]}', "line 1 needs"),
        ("a.jsonl", b'{"messages": [{"role": "user"}]}', "line 1 needs"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_an_unusable_file_is_refused_with_the_place_and_cause(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(GateInputError, match=message):
        read_texts(tmp_path / name)
