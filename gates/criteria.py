"""What a user may hold a bundle to. Imports nothing heavy."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from moeforge.gates.budget import Budget, read_budget
from moeforge.gates.report import Report, read_report
from moeforge.gates.texts import Text, read_texts

PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class Criteria:
    budget: Budget
    texts: Sequence[Text] | None = None  # the built-in probe if None
    baseline: Report | None = None


def read_criteria(
    precision: str, budget: PathLike | None, text: PathLike | None, baseline: PathLike | None
) -> Criteria:
    return Criteria(
        read_budget(Path(budget) if budget else None, precision),
        read_texts(Path(text)) if text else None,
        read_report(Path(baseline)) if baseline else None,
    )
