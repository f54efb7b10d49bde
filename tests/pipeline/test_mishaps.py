"""Builds that are killed, interrupted, starved of disk or run twice at once, over a bundle that must survive."""

import errno
import multiprocessing
import os
import random
import resource
import shutil
import signal
import sys
import time

import pytest

from moeforge.pipeline import cli
from moeforge.runtime import BundleError, Engine

# Forked from one process that has done the imports, so that a build is all work and no waiting.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["moeforge.pipeline.assembling", "moeforge.pipeline.cli", "torch.onnx", "pytest"])


def command_line(arguments, log, cache, largest_file):
    os.environ["MOEFORGE_CACHE"] = cache
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it as ignored
    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 2)
    resource.setrlimit(resource.RLIMIT_FSIZE, (largest_file, largest_file))
    sys.argv = ["moeforge", *map(str, arguments)]
    cli.main()


class Site:
    def __init__(self, olmoe, folder):
        self.source, self.folder, self.bundle = olmoe.source, folder, folder / "out put" / "bundle"
        shutil.copytree(olmoe.bundle, self.bundle)

    def start(self, context, log="log", largest_file=resource.RLIM_INFINITY, until=None):
        arguments = ("build", self.source, "--output", self.bundle, "--target", "cpu", "--max-context", context)
        (self.folder / log).write_text("")
        settings = (arguments, self.folder / log, os.environ["MOEFORGE_CACHE"], largest_file)
        process = PROCESSES.Process(target=command_line, args=settings)
        process.start()
        while until and until not in self.log(log) and process.is_alive():
            time.sleep(0.002)
        return process

    def log(self, name="log"):
        return (self.folder / name).read_text()

    def context(self):
        """Of the bundle, which must load and run."""
        engine = Engine.load(self.bundle)
        assert len(engine.generate([[5]], max_new_tokens=2, ignore_eos=True)[0].token_ids) == 2
        return engine.context

    def leftovers(self):
        return [path for path in self.bundle.parent.iterdir() if path != self.bundle]


@pytest.fixture
def site(olmoe, tmp_path):
    return Site(olmoe, tmp_path)


def status(process):
    process.join()
    return process.exitcode


@pytest.mark.parametrize("kills", [2, pytest.param(20, marks=pytest.mark.thorough)])
def test_a_build_killed_at_any_moment_leaves_a_whole_bundle_and_the_next_one_clears_up(site, kills):
    moments = random.Random(0)
    stages = ["Writing", "Running the reference", "Tracing", "Loading", "Running the engine", "Comparing"]
    for kill in range(kills):
        before, process = site.context(), site.start(100 + kill, until=stages[kill % len(stages)])
        time.sleep(moments.uniform(0, 0.03))
        process.kill()
        process.join()
        assert site.context() in (before, 100 + kill)
        for staging in site.bundle.parent.glob(".*/staging"):
            if not (staging / "manifest.json").exists():  # which is written only after the gate
                with pytest.raises(BundleError, match="not a bundle"):
                    Engine.load(staging)
    assert status(site.start(99)) == 0
    assert (site.context(), site.leftovers()) == (99, [])


def test_ctrl_c_leaves_no_traceback_and_no_trace(site):
    process = site.start(99, until="Tracing")
    time.sleep(0.5)
    os.kill(process.pid, signal.SIGINT)
    assert status(process) == 130
    assert "Traceback" not in site.log()
    assert (site.context(), site.leftovers()) == (640, [])


def test_a_write_that_fails_gets_one_message_and_harms_nothing(site):
    assert status(site.start(99, largest_file=50_000)) == 2
    assert os.strerror(errno.EFBIG) in site.log().splitlines()[-1]
    assert (site.context(), site.leftovers()) == (640, [])


def test_of_two_builds_at_once_the_second_finds_the_work_done(site):
    assert [status(process) for process in [site.start(99, "first"), site.start(99, "second")]] == [0, 0]
    assert ("Tracing" in site.log("first")) != ("Tracing" in site.log("second"))
    assert (site.context(), site.leftovers()) == (99, [])
