"""What the pipeline itself can raise."""

from pathlib import Path

from moeforge.engines.errors import BuildError
from moeforge.export.errors import CheckpointError
from moeforge.gates.errors import GateInputError
from moeforge.gates.report import Report
from moeforge.pipeline.exit_status import FailedGateError
from moeforge.runtime.errors import BundleError, RequestError
from moeforge.serving.errors import ServeError


class PipelineError(ValueError):
    """A model cannot be found, or an output cannot be written. The message names the cause and the cure."""


class GateError(FailedGateError):
    """A build failed its gate, and published nothing."""

    def __init__(self, report: Report, kept: Path | None) -> None:
        """`kept` is None if the bundle was up to date, and so has only been gated."""
        failures = "".join(f"\n  {check.name}: {check.detail}" for check in report.checks if not check.passed)
        super().__init__(
            f"The gate failed, so nothing was published.{failures}\nThe files and a report are in {kept}"
            if kept
            else f"The bundle was up to date and is left as it was, but it fails this gate.{failures}"
        )
        self.report = report
        self.kept = kept


# Errors that the user can cure, as opposed to faults in moeforge.
BAD_INPUT = (BuildError, BundleError, CheckpointError, GateInputError, PipelineError, RequestError, ServeError, OSError)
