"""Keeps a gate from measuring a bundle on the text that it was calibrated on, which would flatter it."""

import json
from collections.abc import Iterable, Set
from pathlib import Path

import xxhash

from moeforge.gates.errors import GateInputError
from moeforge.gates.texts import Text

FINGERPRINTS = "calibration.json"  # in a bundle: hashes, from which the text cannot be read
RUN = 64  # characters
TOLERATED_SHARE = 0.1  # of a text, for stock phrases and licence headers


def fingerprints(texts: Iterable[Text]) -> list[int]:
    """One for each run, end to end."""
    return sorted({fingerprint for text in texts for fingerprint in _hashes(text, RUN)})


def first_seen(texts: Iterable[Text], known: Set[int]) -> Text | None:
    """The first text that has more than a little in common with those behind the fingerprints."""
    for text in texts:
        hashes = _hashes(text, 1)
        if sum(each in known for each in hashes) * RUN > TOLERATED_SHARE * (len(hashes) + RUN):
            return text
    return None


def expect_unseen(texts: Iterable[Text], bundle: Path) -> None:
    if (file := bundle / FINGERPRINTS).is_file():
        refuse_seen(texts, set(json.loads(file.read_bytes())))


def refuse_seen(texts: Iterable[Text], known: Set[int]) -> None:
    if known and (text := first_seen(texts, known)):
        raise GateInputError(
            f"{text.name} overlaps the text that this bundle was calibrated on, so the gate would flatter it. "
            "Gate on another text."
        )


def _hashes(text: Text, stride: int) -> list[int]:
    plain = " ".join(text.plain.split())
    runs = (plain[at : at + RUN] for at in range(0, len(plain) - RUN + 1, stride))
    return [xxhash.xxh3_64_intdigest(run.encode(errors="replace")) for run in runs]
