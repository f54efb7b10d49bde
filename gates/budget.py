"""How much quality each precision may cost."""

import tomllib
from dataclasses import dataclass, fields, replace
from pathlib import Path

from moeforge.gates.errors import GateInputError


@dataclass(frozen=True)
class Budget:
    max_mean_kl: float
    max_p99_kl: float
    min_top1_agreement: float
    max_perplexity_ratio: float
    set_by_user: bool = False
    follows_noise: bool = True  # whether mean KL is also bound by what plain rounding costs on the same model and text


# Ceilings, whatever the model and the text.
DEFAULT_BUDGETS = {
    "fp32": Budget(1e-4, 1e-2, 0.99, 1.005),
    "bf16": Budget(0.03, 0.5, 0.90, 1.05),
    "fp16": Budget(0.01, 0.2, 0.93, 1.03),
    "int8": Budget(0.05, 0.8, 0.88, 1.05),
    "int4": Budget(0.6, 8.0, 0.65, 1.6),
}
LIMITS = [field.name for field in fields(Budget) if field.type is float]


def read_budget(file: Path | None, precision: str) -> Budget:
    """`file` has a table for each precision; what it leaves out keeps its default."""
    if file is None:
        return DEFAULT_BUDGETS[precision]
    try:
        tables = tomllib.loads(file.read_text("utf-8-sig"))
    except ValueError as error:
        raise GateInputError(f"{file} is not valid TOML in UTF-8 ({error}).") from error
    for name, table in tables.items():
        if name not in DEFAULT_BUDGETS or not isinstance(table, dict):
            raise GateInputError(
                f'{file}: "{name}" is not a table named for a precision ({", ".join(DEFAULT_BUDGETS)}).'
            )
        for key, limit in table.items():
            if key not in LIMITS:
                raise GateInputError(f'{file}: [{name}] has no setting "{key}" (it has {", ".join(LIMITS)}).')
            if type(limit) not in (int, float) or not limit >= 0:
                raise GateInputError(f"{file}: [{name}] {key} must be a number of 0 or more, not {limit!r}.")
            if key == "min_top1_agreement" and limit > 1:
                raise GateInputError(f"{file}: [{name}] {key} is a share from 0 to 1, not {limit!r}.")
    given = tables.get(precision, {})
    return replace(
        DEFAULT_BUDGETS[precision], **given, set_by_user=precision in tables, follows_noise="max_mean_kl" not in given
    )
