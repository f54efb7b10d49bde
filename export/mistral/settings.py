"""Takes checked values out of a JSON object, and refuses the ones that nothing took."""

import json
import math
from collections.abc import Mapping
from itertools import pairwise
from pathlib import Path
from typing import Any

from moeforge.export.errors import CheckpointError


class Settings:
    """Null counts as absent. Where a method takes several keys, they are spellings of one setting."""

    def __init__(self, file: Path, values: Mapping[str, Any], prefix: str = "") -> None:
        self._file = file
        self._prefix = prefix
        self._unread = {key: value for key, value in values.items() if value is not None}

    def __contains__(self, key: str) -> bool:
        return key in self._unread

    def error(self, key: str, fault: str, cure: str = "Repair or replace the file.") -> CheckpointError:
        return CheckpointError(f'{self._file}: "{self._prefix}{key}" {fault}. {cure}')

    def take(self, *keys: str, default: Any = None) -> Any:
        found = {key: self._unread.pop(key) for key in keys if key in self}
        for first, second in pairwise(found):
            if found[first] != found[second]:
                raise self.error(second, f'contradicts "{first}"')
        return next(iter(found.values()), default)

    def size(self, *keys: str, default: int | None = None) -> int:
        return int(self._positive(keys, (int,), "a positive integer", default))

    def number(self, *keys: str, default: float | None = None) -> float:
        return float(self._positive(keys, (int, float), "a positive number", default))

    def flag(self, *keys: str, default: bool) -> bool:
        key, value = self._spelling(keys), self.take(*keys, default=default)
        if not isinstance(value, bool):
            raise self.error(key, f"must be true or false, not {json.dumps(value)}")
        return value

    def section(self, *keys: str) -> "Settings":
        key, values = self._spelling(keys), self.take(*keys, default={})
        if not isinstance(values, dict):
            raise self.error(key, f"must be an object, not {json.dumps(values)}")
        return Settings(self._file, values, f"{key}.")

    def expect(self, key: str, *supported: object) -> None:
        if key in self and (value := self.take(key)) not in supported:
            raise self.error(
                key,
                f"is {json.dumps(value)}, which is not supported",
                f"Use a checkpoint in which it is {' or '.join(map(json.dumps, supported))}.",
            )

    def finish(self) -> None:
        if self._unread:
            raise self.error(
                next(iter(self._unread)),
                "is not a supported setting, and may change what the model computes",
                "Use the model's Hugging Face release, or remove the key if you know that it does not.",
            )

    def _spelling(self, keys: tuple[str, ...]) -> str:
        return next((key for key in keys if key in self), keys[0])

    def _positive(self, keys: tuple[str, ...], types: tuple[type, ...], wanted: str, default: float | None) -> float:
        key = self._spelling(keys)
        value: float | None = self.take(*keys, default=default)
        if value is None:
            raise self.error(key, "is missing")
        if type(value) not in types or not 0 < value < math.inf:
            raise self.error(key, f"must be {wanted}, not {json.dumps(value)}")
        return value
