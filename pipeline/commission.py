"""One bundle that a build has to make."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from moeforge.engines.targets import Target
from moeforge.gates.criteria import Criteria
from moeforge.gates.report import Report
from moeforge.gates.report_files import write_reports
from moeforge.pipeline.workspace import Workspace
from moeforge.runtime.manifest import Recipe


@dataclass(frozen=True)
class Commission:
    target: Target
    recipe: Recipe
    criteria: Criteria
    workspace: Workspace
    files_given: dict[str, str]  # by option, for the command that builds the bundle again
    report_folder: Path | None
    on_report: Callable[[Report], object] | None

    def deliver(self, report: Report) -> None:
        """Hands the gate's report over, whether or not it passed."""
        if self.report_folder:
            write_reports(report, self.report_folder)
        if self.on_report:
            self.on_report(report)
