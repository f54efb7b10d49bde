"""The command line. Each command imports what it needs, so that --help is instant and `run` loads no torch."""

import io
import json
import sys
from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Option

from moeforge import pipeline
from moeforge.pipeline.exit_status import FailedGateError, exit_status
from moeforge.serving.options import KEY_VARIABLE, Options

app = typer.Typer(
    help="Sparse, verified inference engines for mixture-of-experts models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Model = Annotated[str, Argument(help="An alias such as granite or olmoe, a Hub id, or a folder.", metavar="MODEL")]
BundleFolder = Annotated[Path, Argument(help="A folder that `moeforge build` made.", metavar="BUNDLE")]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
Threads = Annotated[int | None, Option(help="CPU threads.", show_default="one for each core")]
BudgetFile = Annotated[Path | None, Option(help="A TOML file of the quality that each precision may cost.")]
GateText = Annotated[Path | None, Option(help="Plain text or JSON Lines to gate on.", show_default="a built-in probe")]
Baseline = Annotated[Path | None, Option(help="Fail on a regression from this report.json.")]
ReportFolder = Annotated[Path | None, Option(help="A folder for the gate's JSON, JUnit, Markdown and HTML reports.")]


@app.command()
def build(
    model: Model,
    output: Annotated[
        Path | None,
        Option(
            help="The bundle's folder. With several targets, the folder that holds one bundle for each.",
            show_default="bundles/MODEL-TARGET-PRECISION",
        ),
    ] = None,
    target: Annotated[str, Option(help="cpu, cuda, triton, a GPU such as sm89 or rtx4090, or a list: a,b.")] = "auto",
    precision: Annotated[str | None, Option(help="fp32, bf16, fp16, int8 or int4.", show_default="by target")] = None,
    max_context: Annotated[int, Option(help="The most tokens in one sequence.")] = 4096,
    max_batch: Annotated[int, Option(help="The most sequences at once.")] = 16,
    calibration_text: Annotated[
        Path | None, Option(help="Text or JSON Lines to round int4 weights for.", show_default="the model's own")
    ] = None,
    experts: Annotated[
        Literal["standard", "plugin"], Option(help="plugin: our sparse kernels inside mainline TensorRT.")
    ] = "standard",
    budget: BudgetFile = None,
    text: GateText = None,
    baseline: Baseline = None,
    report: ReportFolder = None,
    threads: Threads = None,
    quiet: Annotated[bool, Option("--quiet", help="Print only the bundle's folder.")] = False,
) -> None:
    """Build a bundle, and publish it if it passes the gate."""
    from moeforge.gates.report import Report
    from moeforge.pipeline import building, inspecting, summaries, terminal

    reports: list[Report] = []
    with terminal.progress_bars() as progress:
        folders = building.build_all(
            model,
            output=output,
            target=target,
            precision=precision,
            max_context=max_context,
            max_batch=max_batch,
            calibration_text=calibration_text,
            experts=experts,
            budget=budget,
            text=text,
            baseline=baseline,
            report=report,
            on_report=reports.append,
            threads=threads,
            progress=progress,
        )
    if quiet:
        print(*folders, sep="\n")
    else:
        gates = map(summaries.gate_summary, reports if text or baseline or report else ())
        bundles = (summaries.bundle_summary(inspecting.describe_bundle(folder)) for folder in folders)
        print(*bundles, *gates, sep="\n\n")


@app.command()
def run(
    bundle: BundleFolder,
    prompt: Annotated[str | None, Option(show_default="standard input")] = None,
    chat: Annotated[bool, Option("--chat", help="Use the model's chat template.")] = False,
    max_new_tokens: int = 256,
    temperature: Annotated[float, Option(help="0 takes the likeliest token.")] = 0.0,
    top_k: int | None = None,
    top_p: float = 1.0,
    seed: int | None = None,
    stop: Annotated[list[str] | None, Option(help="End before this text. May be repeated.")] = None,
    threads: Threads = None,
) -> None:
    """Continue a prompt, or chat."""
    from moeforge.pipeline import running
    from moeforge.runtime.engine import Engine, Settings

    settings = Settings(
        max_new_tokens=max_new_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        seed=seed,
        stop=stop or (),
    )
    running.run(Engine.load(bundle, threads=threads, max_batch=1), prompt, chat, settings)


@app.command()
def serve(
    bundle: BundleFolder,
    host: Annotated[str, Option(help="Any but a loopback address needs an API key.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    api_key: Annotated[
        str | None, Option(envvar=KEY_VARIABLE, help="Prefer the variable: other users can read a command line.")
    ] = None,
    allow_origin: Annotated[
        list[str] | None, Option(help="A web page's origin that may call. May be repeated.")
    ] = None,
    max_batch: Annotated[int | None, Option(help="Sequences at once.", show_default="the bundle's")] = None,
    max_queue: Annotated[int, Option(help="Sequences that may wait for a row.")] = Options.max_queue,
    max_body_bytes: int = Options.max_body_bytes,
    reuse_prefix: Annotated[bool, Option(help="Start from the cache of a prompt that began the same.")] = True,
    share_prefixes: Annotated[
        bool, Option("--share-prefixes", help="Let clients that trust each other reuse any part of another's prompt.")
    ] = False,
    stream_interval: Annotated[
        float, Option(help="The least seconds between writes to a stream.")
    ] = Options.stream_interval,
    drain_seconds: Annotated[int, Option(min=0, help="How long open requests may go on after SIGTERM.")] = 300,
    threads: Threads = None,
) -> None:
    """Serve a bundle over HTTP, with OpenAI's interface."""
    from moeforge.runtime import Engine
    from moeforge.serving import server

    options = Options(
        api_key=api_key,
        allowed_origins=allow_origin or (),
        max_queue=max_queue,
        max_body_bytes=max_body_bytes,
        reuse_prefix=reuse_prefix,
        share_prefixes=share_prefixes,
        stream_interval=stream_interval,
    )
    with server.bind(host, port, options) as listener:  # before the load, so that a bad address fails at once
        server.serve(Engine.load(bundle, threads=threads, max_batch=max_batch), listener, options, drain_seconds)


@app.command()
def gate(
    bundle: BundleFolder,
    reference: Annotated[str | None, Option(metavar="MODEL", show_default="the bundle's source")] = None,
    text: GateText = None,
    baseline: Baseline = None,
    budget: BudgetFile = None,
    report: ReportFolder = None,
    threads: Threads = None,
) -> None:
    """Check a bundle against PyTorch."""
    from moeforge.gates.report_files import write_reports
    from moeforge.pipeline import summaries, terminal

    if report:
        report.mkdir(parents=True, exist_ok=True)  # before the minute of work, in case it cannot be made
    with terminal.progress_bars() as progress:
        found = pipeline.gate(
            bundle, reference=reference, text=text, baseline=baseline, budget=budget, threads=threads, progress=progress
        )
    print(summaries.gate_summary(found))
    if report:
        write_reports(found, report)
    if not found.passed:
        raise FailedGateError


@app.command()
def inspect(name: Annotated[str, Argument(metavar="BUNDLE|MODEL")], as_json: AsJson = False) -> None:
    """Describe a bundle, or say whether a model is supported and what it needs."""
    from moeforge.pipeline import inspecting, summaries
    from moeforge.runtime.manifest import MANIFEST

    is_bundle = Path(name, MANIFEST).is_file()
    facts = inspecting.describe_bundle(Path(name)) if is_bundle else inspecting.describe_model(name)
    summarize = summaries.bundle_summary if is_bundle else summaries.model_summary
    print(json.dumps(facts, indent=2) if as_json else summarize(facts))


@app.command()
def bench(bundle: BundleFolder, threads: Threads = None, as_json: AsJson = False) -> None:
    """Measure a bundle's speed, in tokens per second."""
    from dataclasses import asdict

    from moeforge.pipeline import summaries, terminal
    from moeforge.runtime import Engine
    from moeforge.runtime.throughput import measure_throughput

    engine = Engine.load(bundle, threads=threads)
    with terminal.progress_bars() as progress:
        rates = {case: asdict(rate) for case, rate in measure_throughput(engine, progress("Timing")).items()}
    print(json.dumps(rates, indent=2) if as_json else summaries.throughput_summary(rates))


@app.command()
def export(model: Model, output: Annotated[Path, Option(help="The folder for model.onnx.")]) -> None:
    """Write a float32 ONNX model that stock runtimes can load."""
    from moeforge.pipeline import terminal

    with terminal.progress_bars() as progress:
        graph = pipeline.export(model, output, progress=progress)
    print(graph)


@app.command()
def convert(
    input_dir: Annotated[Path, Option("--input-dir", "--input_dir", help="A Mistral-native checkpoint.")],
    output_dir: Annotated[Path, Option("--output-dir", "--output_dir")],
    model_size: Annotated[
        Literal["7B", "22B"] | None,
        Option("--model-size", "--model_size", help="Only checked: it is detected."),
    ] = None,
    safe_serialization: Annotated[
        Literal["true", "false"], Option("--safe-serialization", "--safe_serialization", case_sensitive=False)
    ] = "true",
) -> None:
    """Convert a Mistral-native checkpoint to Hugging Face format."""
    from moeforge.pipeline import terminal
    from moeforge.pipeline.threads import limited_threads

    with limited_threads(None), terminal.progress_bars() as progress:
        folder = pipeline.convert(
            input_dir,
            output_dir,
            model_size=model_size,
            safe_serialization=safe_serialization == "true",
            progress=progress,
        )
    print(folder)


@app.command()
def doctor(
    gpu_test: Annotated[
        bool, Option("--gpu-test", help="Also build, gate and time a tiny model for each target that runs here.")
    ] = False,
) -> None:
    """List the GPU, driver, libraries and usable targets, with the cure for each thing missing."""
    from moeforge.pipeline.doctor import examine, usable_targets
    from moeforge.pipeline.summaries import table

    print(*map(table, examine()), sep="\n\n")
    if gpu_test:
        from moeforge.pipeline.target_tests import try_targets

        print("\nA tiny random OLMoE on each target. Its speed says little of a real model's.", flush=True)
        passes = []
        for outcome in try_targets(usable_targets()):
            print(f"{outcome.target}: {'' if outcome.passed else 'FAILED. '}{outcome.detail}", flush=True)
            passes.append(outcome.passed)
        raise typer.Exit(0 if all(passes) else 2)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a model can write what the terminal's encoding cannot
    try:
        app()
    except (Exception, SystemExit) as ending:
        sys.exit(exit_status(ending))
