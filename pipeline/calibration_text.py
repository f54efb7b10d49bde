"""Reads the text that a user gives for calibration. Imports nothing heavy."""

import json
from collections.abc import Sequence
from pathlib import Path

import xxhash

from moeforge.gates.overlap import fingerprints, first_seen
from moeforge.gates.texts import Text, probe_texts, read_texts
from moeforge.pipeline.errors import PipelineError

MAX_BYTES = 200_000_000
PIECE = 2000  # characters: about 500 tokens of English
USED = 40 * PIECE
MOST_PIECES = 1000


def read_calibration_text(file: Path) -> list[Text]:
    """Pieces from all over the file, as many as calibration uses."""
    pieces = [piece for text in read_texts(file, MAX_BYTES) for piece in _pieces(text)]
    size = sum(min(len(piece.plain), PIECE) for piece in pieces)
    if not size:
        raise PipelineError(f"{file} has no text in it.")
    count = min(len(pieces), MOST_PIECES, USED * len(pieces) // size)
    chosen = [pieces[turn * len(pieces) // count] for turn in range(count)]
    if text := first_seen(probe_texts(), set(fingerprints(chosen))):
        raise PipelineError(f'{file} holds "{text.name}" of the text that the gate measures. Calibrate on another.')
    return chosen


def digest(texts: Sequence[Text] | None) -> str | None:
    return xxhash.xxh3_128_hexdigest(json.dumps([text.content for text in texts]).encode()) if texts else None


def _pieces(text: Text) -> list[Text]:
    if not isinstance(text.content, str):
        return [text]
    return [Text(text.name, text.content[at : at + PIECE]) for at in range(0, len(text.content), PIECE)]
