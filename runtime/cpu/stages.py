"""Runs a whole step with the GIL released, on however many threads turn up.

A stage is a number of tasks. Each thread works through its own share of them and then helps with the others' shares.
Whoever finishes the last task opens the next stage, so no stage waits for a thread that wakes late.
"""

from collections.abc import Callable

import numpy as np

from moeforge.runtime.backend import Integers
from moeforge.runtime.cpu.attention import plan_attention, run_attention
from moeforge.runtime.cpu.primitives import SOURCES, bump, entry_point, give_way, inlined, integer, kernel, peek
from moeforge.runtime.cpu.products import Table, plan_product, run_product
from moeforge.runtime.cpu.program import Op
from moeforge.runtime.cpu.records import Record, Records
from moeforge.runtime.cpu.token_ops import run_on_row

# A stage's counters, a cache line apart: its tasks (0 until it opens), those done, and those taken from each share.
LINE_BYTES = 64
TASKS, DONE, TAKEN = 0, LINE_BYTES, 2 * LINE_BYTES
SPINS = 4096  # before a waiting thread offers its core to others
LINGER = 2000  # such offers between steps, about half a millisecond, before it goes to sleep


def new_counters(stages: int, threads: int, tokens: int) -> Integers:
    """The first stage, which embeds the tokens, is open. One more, after the last, opens when the step is done."""
    counters = np.zeros((stages + 1, 2 + threads, LINE_BYTES // 8), np.int64)
    counters[0, 0, 0] = tokens
    return counters


@kernel
def _wait(counters: int) -> int:
    """Until the stage opens. Returns the number of its tasks."""
    spins = 0
    while not peek(counters + TASKS):
        spins += 1
        if spins > SPINS:
            give_way()
    return int(peek(counters + TASKS))


@kernel
def _linger(next_begun: int) -> None:
    """A thread that sleeps between two steps wakes late, and often on the core of the thread that woke it."""
    for _ in range(LINGER):
        if peek(next_begun):
            return
        give_way()


@kernel
def _plan(instructions: Records, stage: Record, table: Table, tokens: int, length: int) -> int:
    """The number of the stage's tasks."""
    leading: Record = instructions[stage.first]
    if leading.op == Op.PRODUCT:
        return plan_product(leading, tokens, table)
    if leading.op == Op.ATTEND:
        return plan_attention(leading, tokens // length, length)
    return int(tokens * leading.out.fan)


@inlined
def _run(stage: Records, task: int, table: Table, tokens: Records, length: int, wanted: Integers, scratch: int) -> None:
    for instruction in stage:
        if instruction.op == Op.PRODUCT:
            run_product(instruction, task, table)
        elif instruction.op == Op.ATTEND:
            run_attention(instruction, task, tokens, length, scratch)
        else:
            run_on_row(instruction, task, tokens[task // instruction.out.fan], wanted, scratch)


def _compile(sources: str) -> Callable[..., None]:
    def work(
        instructions: Records,
        table: Table,
        scratches: Integers,
        stages: Records,
        tokens: Records,
        length: int,
        wanted: Integers,
        counters: Integers,
        begun: Integers,
        next_begun: Integers,
        thread: int,
    ) -> None:
        """`scratches` are the addresses of each thread's own memory. `length` is the new tokens in each row."""
        _ = sources  # Numba's cache notices changes to a closure, but not to the other files that a function calls
        at, threads = integer(counters.ctypes.data), len(scratches)
        bump(integer(begun.ctypes.data), 1)
        for number, stage in enumerate(stages):
            own, tasks, done = instructions[stage.first : stage.end], _wait(at), 0
            for turn in range(threads):
                share = (thread + turn) % threads
                start, end = -(-share * tasks // threads), -(-(share + 1) * tasks // threads)
                taken = at + TAKEN + share * LINE_BYTES
                while start + peek(taken) < end:
                    task = start + bump(taken, 1)
                    if task < end:
                        _run(own, task, table, tokens, length, wanted, scratches[thread])
                        done += 1

            finished = done and (done == tasks or bump(at + DONE, done) + done == tasks)
            at += counters.strides[0]
            if finished and number + 1 == len(stages):
                bump(at + TASKS, 1)
            elif finished:
                following: Record = stages[number + 1]
                count = len(wanted) if following.picked else len(tokens)
                bump(at + TASKS, _plan(instructions, following, table, count, length))
        _wait(at)
        if thread:
            _linger(integer(next_begun.ctypes.data))

    return entry_point(work)


work = _compile(SOURCES)
