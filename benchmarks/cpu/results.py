"""A comparison's figures, as a table and as a chart."""

import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.cpu.side import CASES
from moeforge.runtime.throughput import Rate

FORMATS = {"Share": ".0%", "KL": ".4f", "GB": ".2f", ", s": ".2f"}  # by a word of the row's name
OUR_COLOURS, PEER_COLOURS = ("#1b6ca8", "#1e8a5a"), ("#a9c7de", "#a8d5be")


@dataclass
class Results:
    columns: Sequence[str]
    peers: Mapping[str, str]  # of each of our columns
    runs: dict[str, dict[str, list[float]]] = field(default_factory=lambda: defaultdict(dict))  # by row and column
    bandwidths: list[float] = field(default_factory=list)  # of memory, in GB/s, before each case

    def add(self, row: str, column: str, figure: float | None) -> None:
        if figure is not None:
            self.runs[row].setdefault(column, []).append(figure)

    def median(self, row: str, column: str) -> float:
        return statistics.median(self.runs[row][column])

    def ratio(self, row: str, ours: str) -> float | None:
        pair = (ours, self.peers.get(ours, ""))
        return self.median(row, ours) / self.median(row, pair[1]) if self.runs[row].keys() >= set(pair) else None

    def table(self) -> str:
        lines = [["", *self.columns], ["---"] * (1 + len(self.columns))]
        lines += [[row, *(self._cell(row, column) for column in self.columns)] for row in list(self.runs)]
        return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)

    def draw(self, file: Path, title: str) -> None:
        from matplotlib import rc_context
        from matplotlib.figure import Figure

        rows = [case.name for case in CASES if all(self.ratio(case.name, ours) for ours in self.peers)]
        figure = Figure(figsize=(8, 1.2 + 0.8 * len(rows)), layout="constrained")
        axes, height = figure.subplots(), 0.4 / len(self.peers)
        for pair, (ours, peer) in enumerate(self.peers.items()):
            for place, column, colours in ((2 * pair, ours, OUR_COLOURS), (2 * pair + 1, peer, PEER_COLOURS)):
                rates = [self.median(row, column) for row in rows]
                places = [at - 0.4 + (place + 0.5) * height for at in range(len(rows))]
                bars = axes.barh(places, rates, height, color=colours[pair % 2], label=column)
                ratios = [f"  ({self.ratio(row, ours):.2f}x)" if column == ours else "" for row in rows]
                labels = [f"{rate:.0f}{ratio}" for rate, ratio in zip(rates, ratios, strict=True)]
                axes.bar_label(bars, labels, padding=3, fontsize=8)
        axes.set_yticks(range(len(rows)), rows)
        axes.set(xlabel="Tokens per second", title=title, xmargin=0.15)
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False, loc="upper right")
        with rc_context({"svg.fonttype": "none"}):
            figure.savefig(file, metadata={"Date": None} if file.suffix == ".svg" else None)

    def _cell(self, row: str, column: str) -> str:
        if column not in self.runs[row]:
            return ""
        style = next((style for word, style in FORMATS.items() if word in row), ".1f")
        rate, ratio = Rate.of(self.runs[row][column]), self.ratio(row, column)
        spread = f" ({rate.lowest:.1f} to {rate.highest:.1f})" if style == ".1f" else ""
        return f"{rate.median:{style}}{spread}" + (f", **{ratio:.2f}x**" if ratio else "")
