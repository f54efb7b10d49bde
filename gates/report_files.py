"""Writes a report in the forms that CI systems and people read."""

from pathlib import Path

from moeforge.gates.report import Report


def write_reports(report: Report, folder: Path) -> None:
    (folder / "report.json").write_text(report.as_json(), "utf-8")
