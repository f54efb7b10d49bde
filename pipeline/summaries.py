"""What the commands print."""

import json
import shlex
import shutil
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rich.filesize import decimal

from moeforge.gates.report import Report


def bundle_summary(bundle: Mapping[str, Any]) -> str:
    recipe, size, gate = bundle["recipe"], bundle["dimensions"], bundle["gate"]
    rows = [
        ("Bundle", f"{bundle['bundle']} ({decimal(bundle['bytes'])})"),
        ("Model", f"{bundle['origin']['model']} ({_shape(bundle['model_type'], size)})"),
        (
            "Target",
            f"{recipe['target']}, {recipe['precision']}, context {size['context']}, up to {recipe['max_batch']} rows",
        ),
        ("Gate", f"{gate['verdict']}: {_figures(gate)}"),
        *(("Skipped", f"{name}. {detail}") for name, detail in gate.get("not_judged", {}).items()),
        *([("GPU", _gpu_needs(gpu))] if (gpu := bundle["plan"]["gpu"]) else []),
        *(("Note", note) for note in bundle["plan"]["notes"]),
    ]
    if sample := gate["sample"]:
        rows.append(("Sample", json.dumps(sample["prompt"] + sample["text"], ensure_ascii=False)))
    if "chat_template.jinja" in bundle["files"]:
        options = '--chat --prompt "Why is the sky blue?"'
    else:
        options = '--prompt "Once upon a time"' if "tokenizer.json" in bundle["files"] else '--prompt "1 2 3"'
    return table([*rows, ("Next", f"{_command()} run {shlex.quote(bundle['bundle'])} {options}")])


def model_summary(model: Mapping[str, Any]) -> str:
    weights = f"{_count(model['total_parameters'])} in all, {_count(model['active_parameters'])} read for each token"
    head = [
        ("Model", f"{model['model']} ({_shape(model['model_type'], model)})"),
        ("Supported", f"yes, with a context of up to {model['max_context']}"),
        ("Weights", weights),
    ]
    needs: list[Sequence[str]] = [
        (
            "Device",
            "Precision",
            "Disk",
            "RAM to build",
            f"RAM or GPU memory to run one row of {model['context']}",
        )
    ]
    needs += [
        (
            need["device"],
            need["precision"],
            *(decimal(need[key]) for key in ("disk_bytes", "build_ram_bytes", "run_bytes")),
        )
        for need in model["needs"]
    ]
    return f"{table(head)}\n\n{table(needs)}"


def gate_summary(report: Report) -> str:
    words = {"passed": "pass", "failed": "FAIL", "skipped": "skip"}
    rows = [(words[check.result], check.name, check.detail) for check in report.checks]
    if idle := sum(map(len, report.unreached_experts.values())):
        rows.append(
            (
                "note",
                "coverage",
                f"{idle} experts were never chosen: their weights were checked, but they did not run.",
            )
        )
    return f"{table(rows)}\nGate {report.verdict}: {_figures(report.headline())}"


def throughput_summary(rates: Mapping[str, Mapping[str, float]]) -> str:
    return table(
        [(case, "{median:.1f} tokens/s ({lowest:.1f} to {highest:.1f})".format(**rate)) for case, rate in rates.items()]
    )


def _command() -> str:
    """`make` runs moeforge from a virtual environment that is not on the user's PATH."""
    return (
        shlex.quote(sys.argv[0])
        if Path(sys.argv[0]).name == "moeforge" and not shutil.which("moeforge")
        else "moeforge"
    )


def _gpu_needs(gpu: Mapping[str, Any]) -> str:
    return (
        f"{decimal(gpu['memory_bytes'])} with one row, {decimal(gpu['row_bytes'])} for each further row; "
        f"{decimal(gpu['weight_bytes_per_token'])} of weights read for each token"
    )


def _figures(gate: Mapping[str, Any]) -> str:
    return "mean KL {mean_kl:.2g}, top-1 agreement {top1_agreement:.1%}, over {positions} positions".format(**gate)


def _shape(model_type: str, size: Mapping[str, Any]) -> str:
    experts = f"top {size['top_k']} of {size['experts']} experts" if size["experts"] else "dense"
    return f"{model_type}, {size['layers']} layers, {experts}"


def _count(number: int) -> str:
    return f"{number / 1e9:.2f} B" if number >= 1e9 else f"{number / 1e6:.3g} M"


def table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
