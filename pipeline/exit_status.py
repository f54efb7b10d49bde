"""How a command ends. Status 1 means a failed gate and nothing else, so that CI can rely on it."""

import contextlib
import errno
import sys
import traceback

GATE_FAILED, REFUSED, CRASHED = 1, 2, 3
PIPE_CLOSED = 141  # what a shell reports after SIGPIPE


class FailedGateError(Exception):
    """The one cause of status 1."""


def exit_status(ending: BaseException) -> int:
    """Also says on standard error what went wrong."""
    status, message = _explain(ending)
    with contextlib.suppress(OSError):  # standard error may be closed or full too
        print(message, end="", file=sys.stderr)
    return status


def _explain(ending: BaseException) -> tuple[int, str]:
    match ending:
        case SystemExit(code=int(status)) if status != GATE_FAILED:
            return status, ""
        case SystemExit(code=None):
            return 0, ""
        case SystemExit() if isinstance(ending.__context__, BrokenPipeError):  # Typer would give 1
            return PIPE_CLOSED, ""
        case FailedGateError():
            return GATE_FAILED, f"moeforge: {ending}\n" if ending.args else ""
        case ModuleNotFoundError(name=name):  # as in the edge install, which only runs bundles
            return REFUSED, f"moeforge: This command needs {name}, which `pip install .` in a clone installs.\n"
        case OSError(errno=errno.ENOSPC):
            return REFUSED, f"moeforge: {ending}. Free some under the output or the cache, and try again.\n"
    with contextlib.suppress(ImportError):  # a broken install may be the very cause
        from moeforge.pipeline.errors import BAD_INPUT

        if isinstance(ending, BAD_INPUT):
            return REFUSED, f"moeforge: {ending}\n"
    return CRASHED, "".join(traceback.format_exception(ending))
