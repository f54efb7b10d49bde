"""Compiles transformers for all cases at once, each in a process of its own, and then times them one at a time.

A compilation takes a minute or more of one core. The processes share one copy of the weights.
"""

import os
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any, Self

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from benchmarks.gpu_cases import Case, Method
from benchmarks.gpu_peer import peer_run
from moeforge.runtime.throughput import Rate

Way = tuple[Case, str]  # with the experts' implementation


@dataclass(frozen=True)
class Failure:
    reason: str


OUT_OF_TIME = Failure("no time was left. Give more MINUTES")


class PeerWorkers(ExitStack):
    def __init__(self, model: Any, prompts: Mapping[Case, list[list[int]]], method: Method, deadline: float) -> None:
        super().__init__()
        self._given = model.config, dict(model.named_parameters()) | dict(model.named_buffers())
        self._prompts, self._method, self._deadline = prompts, method, deadline
        self._pipes: dict[Way, Connection] = {}
        self._failures: dict[Way, Failure] = {}
        self._stops: dict[Way, Any] = {}

    def __enter__(self) -> Self:
        context = torch.multiprocessing.get_context("spawn")
        # batched_mm is what `generate` decodes with. It pays while rows share few experts.
        ways = [(case, "grouped_mm") for case in self._prompts]
        ways += [(case, "batched_mm") for case in self._prompts if case.steps and case.rows == 1]
        threads = max(1, (os.cpu_count() or 1) // len(ways))
        for way in ways:
            if time.time() > self._deadline:
                self._failures[way] = OUT_OF_TIME
                continue
            self._pipes[way], theirs = context.Pipe()
            arguments = (*self._given, way, self._prompts[way[0]], self._method, threads, theirs)
            process = context.Process(target=_work, args=arguments)
            process.start()
            theirs.close()
            self._stops[way] = process.kill
            self.callback(process.join)
            self.callback(process.kill)
        return self

    def await_compilation(self) -> None:
        """Afterwards no worker is busy."""
        for way, pipe in self._pipes.items():
            is_ready = pipe.poll(min(max(0, self._deadline - time.time()), 86400))
            if failure := _receive(pipe) if is_ready else OUT_OF_TIME:
                self._failures[way] = failure
                self._stops[way]()

    def rates(self, case: Case) -> Iterator[tuple[str, Rate | Failure]]:
        for way in self._pipes | self._failures:
            if way[0] == case:
                if way not in self._failures:
                    self._pipes[way].send("time it")
                yield way[1], self._failures.get(way) or _receive(self._pipes[way])


def _receive(pipe: Connection) -> Any:
    try:
        return pipe.recv()
    except EOFError:
        return Failure("its process ended. See the error above")


def _work(
    config: Any,
    tensors: dict[str, Tensor],
    way: Way,
    prompts: list[list[int]],
    method: Method,
    threads: int,
    pipe: Connection,
) -> None:
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = str(threads)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, experts_implementation="grouped_mm")
    for name, tensor in tensors.items():
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, tensor)
    run = peer_run(model.eval(), *way, prompts, compiled=True)
    method.warm_up(run, is_graphed=True)
    pipe.send(None)
    pipe.recv()
    pipe.send(method.rate(run))
