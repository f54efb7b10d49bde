"""Lets an object replace its threads and locks in a forked child, which inherits only the thread that forked."""

import os
from collections.abc import Callable
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

Owner = TypeVar("Owner")

_repairs: WeakKeyDictionary[Any, Callable[[Any], None]] = WeakKeyDictionary()


def after_fork(owner: Owner, repair: Callable[[Owner], None]) -> None:
    """Calls `repair(owner)` in each forked child, for as long as the owner lives."""
    _repairs[owner] = repair


def _repair_all() -> None:
    for owner, repair in list(_repairs.items()):
        repair(owner)


if hasattr(os, "register_at_fork"):  # Windows cannot fork
    os.register_at_fork(after_in_child=_repair_all)
