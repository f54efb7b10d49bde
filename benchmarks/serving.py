"""Times `moeforge serve` beside `Engine.generate` on the same prompts, in interleaved runs.

python -m benchmarks.serving BUNDLE [--threads 2] [--clients 16]
"""

import asyncio
import contextlib
import json
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import typer

from moeforge.runtime import Engine
from moeforge.runtime.throughput import SHORT_PROMPT_TOKENS, Rate
from moeforge.serving.options import Options

SETTLE_SECONDS = 0.5  # each side's idle threads spin for a while, and must not do so in the other's run
LONG_PROMPT_TOKENS = 1024

Times = list[float]  # of a request's start, and then of each of its tokens


@contextlib.contextmanager
def running_server(bundle: Path, threads: int, stream_interval: float) -> Iterator[int]:
    """Yields its port. It reuses no prefix, so that both sides compute every prompt."""
    command = [sys.executable, "-c", "from moeforge.pipeline.cli import main; main()", "serve", str(bundle)]
    flags = ["--port", "0", "--threads", str(threads), "--stream-interval", str(stream_interval), "--no-reuse-prefix"]
    with subprocess.Popen(command + flags, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as server:
        try:
            assert server.stdout is not None
            if (port := urlsplit(server.stdout.readline().strip()).port) is None:
                raise SystemExit(f"The server did not start. `moeforge serve {bundle}` says why.")
            yield port
        finally:
            server.terminate()


async def stream(port: int, prompt: Sequence[int], tokens: int) -> Times:
    """A bare client that parses nothing until the end, since it shares its cores with the server."""
    settings = {"max_tokens": tokens, "temperature": 0, "ignore_eos": True, "stream": True, "return_token_ids": True}
    body = json.dumps({"prompt": prompt, **settings})
    times = [time.perf_counter()]
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(
        f"POST /v1/completions HTTP/1.0\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
    )
    lines = [(time.perf_counter(), line) async for line in reader if line.startswith(b"data: {")]
    writer.close()
    for moment, line in lines:
        times += [moment] * len(json.loads(line.removeprefix(b"data: "))["choices"][0]["token_ids"])
    if len(times) != 1 + tokens:
        raise SystemExit(f"The server gave {len(times) - 1} tokens of {tokens}.")
    return times


def served(port: int, requests: Sequence[tuple[Sequence[int], int]]) -> list[Times]:
    async def all_at_once() -> list[Times]:
        return await asyncio.gather(*(stream(port, prompt, tokens) for prompt, tokens in requests))

    time.sleep(SETTLE_SECONDS)
    return asyncio.run(all_at_once())


def generated_rate(engine: Engine, prompts: Sequence[Sequence[int]], tokens: int) -> float:
    time.sleep(SETTLE_SECONDS)
    start = time.perf_counter()
    engine.generate(prompts, max_new_tokens=tokens, ignore_eos=True, reuse_prefix=False)
    return len(prompts) * tokens / (time.perf_counter() - start)


def served_rate(clients: Sequence[Times]) -> float:
    seconds = max(times[-1] for times in clients) - min(times[0] for times in clients)
    return sum(len(times) - 1 for times in clients) / seconds


def latencies(clients: Sequence[Times]) -> str:
    """To the first token, and between tokens."""
    gaps = 1000 * np.diff(clients)
    return " | ".join("{:.1f}, {:.1f}".format(*np.percentile(part, [50, 99])) for part in (gaps[:, 0], gaps[:, 1:]))


def main(
    bundle: Path,
    threads: int = 2,
    clients: int = 16,
    tokens: int = 128,
    repeats: int = 5,
    stream_interval: float = Options.stream_interval,
) -> None:
    engine = Engine.load(bundle, threads=threads)
    random, vocabulary = np.random.default_rng(0), engine.bundle.manifest.dimensions.vocabulary
    print("| Clients | Engine, tokens/s | Server, tokens/s | Ratio | First token, ms | Between tokens, ms |")
    print("|---|---|---|---|---|---|")
    with running_server(bundle, threads, stream_interval) as port:
        for count in sorted({1, clients}):
            prompts = random.integers(vocabulary, size=(count, SHORT_PROMPT_TOKENS)).tolist()
            runs = [
                (generated_rate(engine, prompts, length), served(port, [(prompt, length) for prompt in prompts]))
                for length in [4] + [tokens] * repeats
            ][1:]  # the first warms up
            rates = [Rate.of([direct for direct, _ in runs]), Rate.of([served_rate(run) for _, run in runs])]
            cells = " | ".join(f"{rate.median:.1f} ({rate.lowest:.1f} to {rate.highest:.1f})" for rate in rates)
            waits = latencies([times for _, run in runs for times in run])
            print(f"| {count} | {cells} | {rates[1].median / rates[0].median:.1%} | {waits} |", flush=True)

        long = random.integers(vocabulary, size=min(LONG_PROMPT_TOKENS, engine.context - 1)).tolist()
        short, prefill = served(port, [(long[:SHORT_PROMPT_TOKENS], tokens), (long, 1)])
    print(
        f"\nWhile a prompt of {len(long)} tokens took {prefill[1] - prefill[0]:.2f} s, "
        f"another client waited at most {1000 * np.diff(short).max():.0f} ms for a token."
    )


if __name__ == "__main__":
    typer.run(main)
