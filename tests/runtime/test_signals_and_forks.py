import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from moeforge.runtime import BundleError, Engine, forks
from moeforge.runtime.backends import load_backend
from moeforge.runtime.bundle import open_bundle
from moeforge.runtime.interrupts import deferred_interrupt
from moeforge.runtime.manifest import GpuPlan
from tests.runtime.interruptions import at_line
from tests.tiny_models import random_tokens

KERNEL_BUNDLE = Path(__file__).parents[1] / "data/format-1/bundle"


@pytest.fixture(autouse=True)
def python_handles_ctrl_c():
    """A job in the background starts with the signal ignored."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


def test_ctrl_c_at_any_line_of_generate_harms_neither_an_open_stream_nor_a_later_call(engine):
    prompts, settings = [random_tokens(17), random_tokens(20)], {"ignore_eos": True, "reuse_prefix": False}
    expected = engine.generate(prompts, max_new_tokens=2, **settings)
    (bystander,) = engine.generate([[7]], max_new_tokens=6, **settings)
    with at_line(-1, None) as executed:
        engine.generate(prompts, max_new_tokens=2, **settings)

    for line in range(0, executed(), 3):
        engine.submit([running := engine.prepare([7], max_new_tokens=6, **settings)])
        engine.step()
        with pytest.raises(KeyboardInterrupt), at_line(line, lambda: signal.raise_signal(signal.SIGINT)):
            engine.generate(prompts, max_new_tokens=2, **settings)
        assert engine.generate(prompts, max_new_tokens=2, **settings) == expected
        while engine.step():
            pass
        assert (running.completion(), running.error) == (bystander, None)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_second_ctrl_c_does_not_wait_for_the_step():
    survived = []

    def step():
        with deferred_interrupt():
            for count in (1, 2):
                signal.raise_signal(signal.SIGINT)
                survived.append(count)

    with pytest.raises(KeyboardInterrupt):
        step()
    assert survived == [1]


FORKING = """
import os, signal, sys, threading, tracemalloc
from moeforge.runtime import Engine

engine = Engine.load(sys.argv[1], threads=2)
def generate():
    return engine.generate([[5, 6, 7]], max_new_tokens=20, ignore_eos=True)
expected = generate()

# Another thread is in the middle of a step at the fork.
inside, forked = threading.Event(), threading.Event()
stuck = engine.prepare([9])
stuck.advance = lambda logits: (inside.set(), forked.wait(), stuck.fail(RuntimeError()))
engine.submit([stuck])
threading.Thread(target=engine.step).start()
inside.wait()
if os.fork():
    forked.set()
    sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))

signal.alarm(120)
assert generate() == expected
tracemalloc.start()
for _ in range(25):
    generate()
print(tracemalloc.get_traced_memory()[0] // (25 * 20))
"""


def test_a_forked_child_generates_the_same_tokens_and_keeps_no_memory_for_each_step(olmoe):
    for bundle in (KERNEL_BUNDLE, olmoe.bundle):
        bytes_per_step = int(subprocess.check_output([sys.executable, "-c", FORKING, bundle]))
        assert bytes_per_step < 1000


def test_a_gpu_engine_refuses_to_run_in_a_forked_child(olmoe):
    bundle = open_bundle(olmoe.bundle)
    plan = replace(bundle.manifest.plan, gpu=GpuPlan(89, "bf16", 0, 0, 0, {}))
    engine = Engine(replace(bundle, manifest=replace(bundle.manifest, plan=plan)), load_backend(bundle, 1, 1))
    engine.generate([[5]], max_new_tokens=1)
    forks._repairs[engine](engine)
    with pytest.raises(BundleError, match="before the process forked"):
        engine.generate([[5]])
