"""The manual's examples, run on a tiny model."""

import re
from pathlib import Path

import pytest

from moeforge.gates.budget import DEFAULT_BUDGETS, LIMITS, read_budget
from moeforge.pipeline import export
from tests.serving.servers import in_a_thread

ROOT = Path(__file__).parents[1]


def example(page, language="python"):
    return re.search(f"```{language}\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)[1]


def test_the_python_example_runs(olmoe, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(example("docs/run.md").replace('"granite"', repr(str(olmoe.source))), names)
    assert names["logits"].shape == (3, 300)


def test_the_servers_example_streams_a_chat_to_its_end(olmoe):
    names = {}
    with in_a_thread(olmoe.bundle) as server:
        code = example("docs/serve.md").replace(":8000", f":{server.port}").replace("granite-cpu-int8", "bundle")
        exec(code, names)
    assert names["chunk"].choices[0].finish_reason in ("stop", "length")


def test_the_onnx_example_gives_the_engines_logits(olmoe, engine, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    export(olmoe.source, "onnx")
    names = {}
    exec(example("docs/onnx.md"), names)
    assert names["logits"][0, 0] == pytest.approx(engine.logits([46, 290, 18])[2], abs=1e-4)


def test_the_budgets_in_the_manual_are_the_real_ones(tmp_path):
    (tmp_path / "gate.toml").write_text(example("docs/gate.md", "toml"))
    assert read_budget(tmp_path / "gate.toml", "int8").max_mean_kl == 0.008
    page = (ROOT / "docs/gate.md").read_text("utf-8")
    for precision, budget in DEFAULT_BUDGETS.items():
        row = re.search(rf"^\| `{precision}` \|(.*)\|$", page, re.MULTILINE)[1]
        assert list(map(float, row.split("|"))) == [getattr(budget, limit) for limit in LIMITS]


def test_the_readmes_example_runs(olmoe, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec(example("README.md").replace('"granite"', repr(str(olmoe.source))), {})
    assert capsys.readouterr().out


@pytest.mark.parametrize("page", [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / name if name else page
        headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
