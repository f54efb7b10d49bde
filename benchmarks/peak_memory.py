"""Runs a moeforge command, and gives the time and peak anonymous memory of each stage. Linux only.

python -m benchmarks.peak_memory moeforge build FOLDER

Anonymous memory leaves out mapped files, which the system can drop and read again.
"""

import contextlib
import re
import subprocess
import sys
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

SAMPLE_SECONDS = 0.05


@dataclass
class Stage:
    name: str
    start: float
    peak: int = 0


def anonymous_bytes(process: psutil.Process) -> int:
    total = 0
    with contextlib.suppress(psutil.Error, OSError):  # a process may end while it is being read
        for member in (process, *process.children(recursive=True)):
            if found := re.search(r"RssAnon:\s+(\d+) kB", Path(f"/proc/{member.pid}/status").read_text()):
                total += 1024 * int(found[1])
    return total


def main(command: list[str]) -> int:
    stages = [Stage("Starting", time.perf_counter())]
    child = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)

    def follow_stages() -> None:
        for line in child.stderr or ():
            if line.endswith("...\n"):
                stages.append(Stage(line.removesuffix("...\n"), time.perf_counter()))
            else:
                sys.stderr.write(line)

    follower = threading.Thread(target=follow_stages)
    follower.start()
    process = psutil.Process(child.pid)
    while child.poll() is None:
        stages[-1].peak = max(stages[-1].peak, anonymous_bytes(process))
        time.sleep(SAMPLE_SECONDS)
    follower.join()

    ends = [*(stage.start for stage in stages[1:]), time.perf_counter()]
    for stage, end in zip(stages, ends, strict=True):
        print(f"{stage.name:<48}{end - stage.start:7.1f} s{stage.peak / 1e9:7.2f} GB")
    print(f"{'In all':<48}{ends[-1] - stages[0].start:7.1f} s{max(stage.peak for stage in stages) / 1e9:7.2f} GB")
    return child.returncode


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
