"""report.html: one page with no scripts and nothing to fetch."""

import math
from importlib import resources

import numpy as np
from jinja2 import Environment, StrictUndefined

from moeforge.gates.report import Report

MAX_POINTS = 3000  # beyond this, each point of the chart is the worst of its neighbours
DECADES = 8


def report_page(report: Report) -> str:
    source = resources.files(__package__).joinpath("report.html.jinja").read_text("utf-8")
    template = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    return template.from_string(source).render(report=report, chart=_chart(report))


def _chart(report: Report) -> dict[str, object]:
    """KL by position on a logarithmic scale, in shares of the chart's width and height."""
    kl = np.nan_to_num(np.array(report.kl, np.float64), nan=np.inf, posinf=np.inf)
    top = math.ceil(math.log10(max(kl[np.isfinite(kl)].max(initial=0), 1e-12)))
    starts = np.arange(0, len(kl), math.ceil(len(kl) / MAX_POINTS))
    depths = (top - np.log10(np.maximum.reduceat(kl, starts).clip(10.0 ** (top - DECADES), 10.0**top))) / DECADES
    ends = np.cumsum([passage.length for passage in report.passages])
    return {
        "points": list(zip(starts / len(kl), depths, strict=True)),
        "ticks": [(f"1e{top - decade}", decade / DECADES) for decade in range(0, DECADES + 1, 2)],
        "passages": [
            {
                "name": passage.name,
                "start": (end - passage.length) / len(kl),
                "decode": (end - passage.length + passage.prefilled) / len(kl),
                "end": end / len(kl),
            }
            for passage, end in zip(report.passages, ends, strict=True)
        ],
    }
