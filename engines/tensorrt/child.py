"""Runs the compiler in a child process, because TensorRT can abort its host, and reads its log."""

import json
import re
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

from moeforge.engines.errors import BuildError
from moeforge.engines.tensorrt.compile import PROGRESS, Order
from moeforge.runtime.progress import Advance


def compile_in_child(order: Order, advance: Advance) -> int:
    """Returns the bytes that the engine needs for activations, in the largest of its profiles."""
    log = []
    with subprocess.Popen(
        [sys.executable, "-P", "-u", "-m", "moeforge.engines.tensorrt.compile"],  # -P: ignore the user's own modules
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
    ) as child:
        assert child.stdin is not None
        assert child.stdout is not None
        print(json.dumps(asdict(order)), file=child.stdin, flush=True)  # it stays open: the child ends when it closes
        for line in child.stdout:
            if steps := re.fullmatch(rf"{PROGRESS}(\d+) (\d+)\n", line):
                advance(*map(int, steps.groups()))
            else:
                log.append(line.strip())
        child.wait()

    graph = Path(order.graph).name
    if child.returncode:
        errors = [line for line in log if line.startswith("[E]")][:3] or log[-1:]
        raise BuildError(
            f"TensorRT could not compile {graph} (exit status {child.returncode}): {' '.join(errors)} "
            "Try another --precision, or `--target cuda`."
        )
    if unused := [line for line in log if "Unused Input" in line]:
        raise BuildError(f"TensorRT ignores an input of {graph}, so its results would be wrong: {unused[0]}")
    if not (sizes := re.findall(r"Total Activation Memory: (\d+)", "\n".join(log))):
        raise BuildError(
            f"TensorRT did not report the memory that {graph} needs, so the engine cannot be checked. "
            f"Install the {order.library} that moeforge's constraints.txt names."
        )
    return max(map(int, sizes))
