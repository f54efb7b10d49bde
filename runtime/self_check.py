"""The check at first load: a GPU must give the logits that the bundle gave when it passed its gate."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import xxhash

from moeforge.runtime.backend import Backend, Floats
from moeforge.runtime.bundle import Bundle
from moeforge.runtime.caches import cache_folder, keep
from moeforge.runtime.compatibility import rebuild_command
from moeforge.runtime.engine import Engine
from moeforge.runtime.errors import BundleError
from moeforge.runtime.scoring import Scoring

EXPECTED = "self_check.npz"
TOKENS = 32
COLUMNS = 1024  # about how many of each position's logits are kept
# Of the median position's error, relative to the spread of its logits. The median, because rounding
# tips a router at a few positions; a fault in a kernel or in the cache reaches most of them.
LIMIT = 0.1


def record_expected(engine: Engine, tokens: Sequence[int], folder: Path) -> None:
    tokens = tokens[:TOKENS]
    np.savez(folder / EXPECTED, tokens=tokens, logits=_sampled(engine.logits(tokens)))


def check_once(bundle: Bundle, backend: Backend, device: str) -> None:
    """Remembers a pass for these files on this `device`. Leaves the cache zeroed."""
    key = xxhash.xxh3_128_hexdigest(repr((bundle.manifest.files, device)).encode())
    if (passed := cache_folder() / "checked" / key).exists():
        return
    with np.load(bundle.folder / EXPECTED) as stored:
        tokens, expected = stored["tokens"].tolist(), stored["logits"]
    for rows in sorted({1, backend.rows}):
        # Rows at different positions, which finish at different steps and so have to move.
        prefilled = [max(1, len(tokens) // 2 - row % 8) for row in range(rows)]
        scorings = [Scoring(tokens, length) for length in prefilled]
        for _ in Engine(bundle, backend).run(scorings):
            pass
        for row, (scoring, length) in enumerate(zip(scorings, prefilled, strict=True)):
            backend.clear_row(row, len(tokens))
            errors = position_errors(_sampled(scoring.outputs["logits"]), expected)
            _expect_close(bundle, errors[:length], "prefill")
            _expect_close(bundle, errors[length:], f"decode with {rows} row{'s' * (rows > 1)}")
    keep(passed, b"")


def position_errors(logits: Floats, expected: Floats) -> Floats:
    """Spreads, since adding the same number to all of a position's logits changes nothing."""
    errors: Floats = (logits - expected).std(-1) / np.maximum(expected.std(-1), np.finfo(np.float32).tiny)
    return errors


def _sampled(logits: Floats) -> Floats:
    return logits[:, :: max(1, logits.shape[1] // COLUMNS)]


def _expect_close(bundle: Bundle, errors: Floats, phase: str) -> None:
    if not (error := np.median(errors)) <= LIMIT:  # one NaN makes the median NaN, which fails
        raise BundleError(
            f"{bundle.folder} gives wrong results on this GPU, so it will not be used: in {phase} its logits are "
            f"{error:.0%} from those it was gated with, and rounding explains {LIMIT:.0%}. `moeforge gate` on the "
            f"bundle names the layer at fault. To run on the CPU meanwhile: {rebuild_command(bundle, 'cpu')}"
        )
