"""Writes a report in the forms that CI systems and people read."""

import os
import re
from pathlib import Path
from xml.etree import ElementTree

from moeforge.gates.report import Report
from moeforge.gates.report_page import report_page


def write_reports(report: Report, folder: Path, *, announce: bool = True) -> None:
    """With `announce`, the summary also goes to the page of a GitHub job."""
    summary = markdown_summary(report)
    (folder / "report.json").write_text(report.as_json(), "utf-8")
    (folder / "junit.xml").write_bytes(junit_xml(report))
    (folder / "summary.md").write_text(summary, "utf-8")
    # The name of a file that is not UTF-8 holds surrogates, which the other forms escape or leave out.
    (folder / "report.html").write_text(report_page(report), "utf-8", "replace")
    if announce and (job_summary := os.environ.get("GITHUB_STEP_SUMMARY")):
        with Path(job_summary).open("a", encoding="utf-8") as file:
            file.write(summary + "\n")


def junit_xml(report: Report) -> bytes:
    name = _printable(f"moeforge gate: {report.title}")
    failures = sum(not check.passed for check in report.checks)
    suites = ElementTree.Element("testsuites")
    counts = {"tests": len(report.checks), "failures": failures, "skipped": len(report.not_judged)}
    suite = ElementTree.SubElement(suites, "testsuite", {"name": name} | {key: str(n) for key, n in counts.items()})
    for check in report.checks:
        case = ElementTree.SubElement(suite, "testcase", classname=name, name=check.name)
        detail = _printable(check.detail)
        if check.skipped:
            ElementTree.SubElement(case, "skipped", message=detail)
        elif check.passed:
            ElementTree.SubElement(case, "system-out").text = detail
        else:
            ElementTree.SubElement(case, "failure", message=detail).text = detail
    ElementTree.indent(suites)
    xml: bytes = ElementTree.tostring(suites, encoding="utf-8", xml_declaration=True)
    return xml


def markdown_summary(report: Report) -> str:
    lines = [
        f"### Gate {report.verdict}: {_literal(report.title)}",
        "",
        "| Check | Result | Detail |",
        "|---|---|---|",
        *(f"| {c.name} | {c.result if c.passed else '**failed**'} | {_literal(c.detail)} |" for c in report.checks),
        "",
        *(f"- {name}: {figure}" for name, figure in report.figures().items()),
    ]
    return "\n".join(lines) + "\n"


def _printable(text: str) -> str:
    """XML has no way to write most control characters, and a table cell none for a line break."""
    return "".join(character if character.isprintable() else " " for character in text)


def _literal(text: str) -> str:
    """Names from users' files stay text: nothing in them can start markup, a link or a table cell."""
    return re.sub(r"[\\`*_\[\]<>|&~$#@]|:(?=\S)|(?<=www)\.", r"\\\g<0>", _printable(text))
