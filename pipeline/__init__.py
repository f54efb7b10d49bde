"""The stages in order: find a model, convert, trace, lower, gate, publish."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from moeforge.pipeline.building import build, build_all
    from moeforge.pipeline.converting import convert
    from moeforge.pipeline.errors import GateError
    from moeforge.pipeline.exporting import export
    from moeforge.pipeline.gating import gate

__all__ = ["GateError", "build", "build_all", "convert", "export", "gate"]

_HOMES = {
    "GateError": "errors",
    "build": "building",
    "build_all": "building",
    "convert": "converting",
    "export": "exporting",
    "gate": "gating",
}


def __getattr__(name: str) -> object:
    """Imports on first use: the command line lives here too, and `moeforge run` must not load torch."""
    if name not in _HOMES:
        raise AttributeError(name)
    if name in ("convert", "export", "gate"):  # a build loads torch only if it has work to do
        importlib.import_module(f"{__name__}.threads").load_torch()
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
