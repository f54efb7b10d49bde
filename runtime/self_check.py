"""The check at first load: a GPU must give the logits that the bundle gave when it passed its gate."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import SupportsFloat

import numpy as np
import xxhash

from moeforge.runtime.backend import Backend, Floats
from moeforge.runtime.bundle import Bundle
from moeforge.runtime.caches import cache_folder, keep
from moeforge.runtime.compatibility import rebuild_command
from moeforge.runtime.engine import Engine
from moeforge.runtime.errors import BundleError
from moeforge.runtime.scoring import Scoring
from moeforge.runtime.trials import LIMIT_AFTER_TIE, read_far, try_batch, try_far, try_reuse, typical_errors

EXPECTED = "self_check.npz"
TOKENS = 32
COLUMNS = 1024  # about how many of each position's logits are kept
# Of the median position's error, relative to the spread of its logits. The median, because rounding
# tips a router at a few positions; a fault in a kernel or in the cache reaches most of them.
LIMIT = 0.1
FAR_SECONDS = 5  # to read a prompt that fills the context; a slower GPU is checked as far as it gets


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
        _clear(backend, len(tokens))
        for scoring, length in zip(scorings, prefilled, strict=True):
            errors = position_errors(_sampled(scoring.outputs["logits"]), expected)
            _expect_close(bundle, np.median(errors[:length]), "in prefill")
            _expect_close(bundle, np.median(errors[length:]), f"in decode with {rows} row{'s' * (rows > 1)}")
    _check_generation(bundle, backend, tokens)
    keep(passed, b"")


def _check_generation(bundle: Bundle, backend: Backend, tokens: Sequence[int]) -> None:
    """Against this device's own prefill, which has just been checked."""
    engine = Engine(bundle, backend)
    trials = try_batch(engine, tokens, as_prefill=True) + try_reuse(engine, tokens, as_prefill=True)
    *_, read = read_far(engine, tokens, engine.context, FAR_SECONDS, partial(engine.prepare, max_new_tokens=1))
    trials += try_far(engine, read.tokens[:-1], as_prefill=True)
    _clear(backend, read.cached)
    for case, error in typical_errors(trials).items():
        _expect_close(bundle, error, f"generating {case},")
    for trial in trials:  # a fault in one row alone moves no other median
        _expect_close(bundle, np.median(trial.errors), f"generating {trial.case},", LIMIT_AFTER_TIE)


def _clear(backend: Backend, length: int) -> None:
    for row in range(backend.rows):
        backend.clear_row(row, length)


def position_errors(logits: Floats, expected: Floats) -> Floats:
    """Spreads, since adding the same number to all of a position's logits changes nothing."""
    errors: Floats = (logits - expected).std(-1) / np.maximum(expected.std(-1), np.finfo(np.float32).tiny)
    return errors


def _sampled(logits: Floats) -> Floats:
    return logits[:, :: max(1, logits.shape[1] // COLUMNS)]


def _expect_close(bundle: Bundle, error: SupportsFloat, phase: str, limit: float = LIMIT) -> None:
    if not float(error) <= limit:  # one NaN makes a median NaN, which fails
        raise BundleError(
            f"{bundle.folder} gives wrong results on this GPU, so it will not be used: {phase} its logits are "
            f"{float(error):.0%} from the right ones, and rounding explains {limit:.0%}. `moeforge gate` on the "
            f"bundle names the layer at fault. To run on the CPU meanwhile: {rebuild_command(bundle, 'cpu')}"
        )
