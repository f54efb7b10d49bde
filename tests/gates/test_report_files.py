from dataclasses import replace
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

from moeforge.gates.report import Check, read_report
from moeforge.gates.report_files import write_reports
from moeforge.pipeline import gate

MARKUP = '<script>alert("x")</script> | [a](b) **c** `d` &amp;'


@pytest.fixture(scope="module")
def report(olmoe, tmp_path_factory):
    text = tmp_path_factory.mktemp("text") / "text.txt"
    text.write_text("<img src=x> " * 8)
    passed = gate(olmoe.bundle, text=text)
    return replace(passed, model=MARKUP, checks=[*passed.checks, Check("extra", False, f"{MARKUP}\x00\n.")])


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text += data


def test_the_json_holds_the_whole_report(report, tmp_path):
    write_reports(report, tmp_path)
    assert read_report(tmp_path / "report.json") == report


def test_junit_has_a_case_for_each_check(report, tmp_path):
    write_reports(report, tmp_path)
    suite = ElementTree.parse(tmp_path / "junit.xml").find("testsuite")
    assert [case.get("name") for case in suite] == [check.name for check in report.checks]
    assert suite.get("failures") == "1"
    assert suite.find("testcase[@name='extra']/failure").text.startswith(MARKUP)


def test_the_page_stands_alone_and_shows_users_text_as_text(report, tmp_path):
    write_reports(report, tmp_path)
    page = Page((tmp_path / "report.html").read_text("utf-8"))
    assert not {"script", "img", "link"} & page.tags
    assert not {"src", "href"} & page.attributes
    assert all(text in page.text for text in ("Gate failed", MARKUP, report.worst_tokens[0].context))


def test_the_summary_is_appended_to_githubs_and_shows_users_text_as_text(report, tmp_path, monkeypatch):
    (tmp_path / "job.md").write_text("Earlier step\n\n")
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(tmp_path / "job.md"))
    write_reports(report, tmp_path)
    page = Page(MarkdownIt().enable("table").render((tmp_path / "job.md").read_text("utf-8")))
    assert page.text.startswith("Earlier step")
    assert page.text.count(MARKUP) == 2
    assert not {"script", "a", "code"} & page.tags
