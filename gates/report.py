"""A gate's findings, and report.json, which holds all of them."""

import json
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from moeforge.gates.errors import GateInputError

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Check:
    name: str
    passed: bool  # false only for a failure
    detail: str
    skipped: bool = False

    @property
    def result(self) -> str:
        return "failed" if not self.passed else "skipped" if self.skipped else "passed"


def skipped(name: str, reason: str) -> Check:
    return Check(name, True, f"Not judged: {reason}", skipped=True)


@dataclass(frozen=True)
class Quality:
    """The engine against the untouched float32 model. KL is in nats."""

    mean_kl: float
    mean_kl_interval: list[float]  # 95%
    p99_kl: float
    top1_agreement: float
    perplexity_ratio: float
    source_perplexity: float
    prefill_kl: float
    decode_kl: float


@dataclass(frozen=True)
class Span:
    name: str
    length: int
    prefilled: int


@dataclass(frozen=True)
class LayerRouting:
    layer: int
    agreement: float  # the share of tokens for which the twin would choose the same experts
    load: list[int]  # tokens sent to each expert


@dataclass(frozen=True)
class WorstToken:
    passage: str
    position: int
    kl: float
    context: str
    source_token: str
    engine_token: str


@dataclass(frozen=True)
class Report:
    model: str
    target: str
    precision: str
    engine_ran: bool  # false if only the graph of a GPU engine was checked, on the CPU
    checks: list[Check]
    quality: Quality
    input_hash: str  # of the token ids, so that a baseline can be paired with this report
    passages: list[Span]
    kl: list[float]  # at each position
    routing: list[LayerRouting]
    worst_tokens: list[WorstToken]
    # A report from before moeforge 0.3 has none of these.
    source_hash: str | None = None  # of the weights, config and tokenizer that the bundle was built from
    plain_kl: float | None = None  # the mean KL of the source when it is plainly rounded to the bundle's formats
    scored_hash: str | None = None  # of the tokens that were scored
    loss: list[float | None] = field(default_factory=list)  # the engine's at each position; None where not scored
    samples: list[list[int]] = field(default_factory=list)  # what a model with no tokenizer wrote to be judged on

    @property
    def title(self) -> str:
        return f"{self.model}, {self.target}, {self.precision}"

    @property
    def passed(self) -> bool:
        return all(check.passed for check in self.checks)

    @property
    def verdict(self) -> str:
        if not self.passed:
            return "failed"
        if not self.engine_ran:
            return "graph checked, not yet run"
        return f"passed, but {' and '.join(self.not_judged)} not judged" if self.not_judged else "passed"

    @property
    def not_judged(self) -> dict[str, str]:
        return {check.name: check.detail for check in self.checks if check.skipped}

    @property
    def scored_positions(self) -> int:
        return sum(loss is not None for loss in self.loss) or len(self.kl)

    @property
    def unreached_experts(self) -> dict[int, list[int]]:
        """By layer, the experts that no token chose: their weights were checked, but they never ran."""
        idle = {layer.layer: [expert for expert, load in enumerate(layer.load) if not load] for layer in self.routing}
        return {layer: experts for layer, experts in idle.items() if experts}

    def figures(self) -> dict[str, str]:
        """For people, by name."""
        quality, (low, high) = self.quality, self.quality.mean_kl_interval
        figures = {
            "Positions": f"{self.scored_positions} scored, of {len(self.kl)} in {len(self.passages)} passages",
            "Mean KL": f"{quality.mean_kl:.3g} (95% interval {low:.3g} to {high:.3g})",
            "Mean KL in prefill, in decode": f"{quality.prefill_kl:.3g}, {quality.decode_kl:.3g}",
            "99th percentile of KL": f"{quality.p99_kl:.3g}",
            "Top-1 agreement": f"{quality.top1_agreement:.1%}",
            "Perplexity ratio": f"{quality.perplexity_ratio:.4f}",
        }
        if self.plain_kl is not None:
            figures["Mean KL of plain rounding"] = f"{self.plain_kl:.3g}"
        if self.routing:
            idle, experts = map(len, self.unreached_experts.values()), (len(layer.load) for layer in self.routing)
            figures["Experts never chosen"] = f"{sum(idle)} of {sum(experts)}"
        return figures

    def headline(self) -> dict[str, Any]:
        """What the manifest keeps."""
        return {
            "verdict": self.verdict,
            "not_judged": self.not_judged,
            "positions": self.scored_positions,
            **asdict(self.quality),
            "plain_kl": self.plain_kl,
        }

    def as_json(self) -> str:
        derived = {
            "passed": self.passed,
            "verdict": self.verdict,
            "unreached_experts": self.unreached_experts,
        }
        findings = asdict(self)
        for check in findings["checks"]:
            if not check["skipped"]:
                del check["skipped"]
        content = json.dumps({"format_version": FORMAT_VERSION, **derived, **findings})
        # JSON has no NaN or infinity, which a faulty engine can give.
        return json.dumps(json.loads(content, parse_constant=lambda _: None), indent=1) + "\n"


def read_report(file: Path) -> Report:
    try:
        content = json.loads(file.read_bytes())
        version = content["format_version"]
        if version == FORMAT_VERSION:
            lists = {"checks": Check, "passages": Span, "routing": LayerRouting, "worst_tokens": WorstToken}
            content |= {name: [part(**item) for item in content[name]] for name, part in lists.items()}
            content["quality"] = Quality(**content["quality"])
            return Report(**{each.name: content[each.name] for each in fields(Report) if each.name in content})
    except (ValueError, TypeError, KeyError) as error:
        raise GateInputError(
            f"{file} is not a gate report ({error!r}). `moeforge gate --report DIR` writes one."
        ) from error
    raise GateInputError(
        f"{file} has format version {version}, and this moeforge reads version {FORMAT_VERSION}. Upgrade moeforge."
    )
