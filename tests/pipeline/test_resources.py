"""A build stays within the disk, the memory and the threads that it has."""

import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from moeforge.pipeline import calibration_passages, gating, resources, threads
from moeforge.runtime import host


@pytest.mark.parametrize("linked", [False, True], ids=["a mount point", "a link to another disk"])
def test_the_disk_check_looks_at_the_cache_folders_own_file_system(linked, olmoe, moeforge, tmp_path, monkeypatch):
    (full := tmp_path / "full").mkdir()
    (tmp_path / "link").symlink_to(full)
    monkeypatch.setenv("MOEFORGE_CACHE", str(tmp_path / "link" if linked else full))
    monkeypatch.setattr(
        resources.shutil, "disk_usage", lambda place: SimpleNamespace(free=0 if Path(place).samefile(full) else 10**12)
    )
    result = moeforge("build", olmoe.source, "--output", tmp_path / "bundle", "--target", "cpu", "--precision", "int4")
    assert result.returncode == 2
    assert f"of disk in {full}, which has 0 bytes free" in result.stderr


def test_a_build_too_large_for_its_container_is_refused(olmoe, moeforge, tmp_path, monkeypatch):
    monkeypatch.setattr(host, "_memory_left_in_cgroups", lambda: [5 * 10**8])
    result = moeforge("build", olmoe.source, "--output", tmp_path / "bundle", "--target", "cpu")
    assert result.returncode == 2
    assert "of memory, and 500.0 MB is free" in result.stderr


def test_the_threads_option_reaches_torch_and_every_engine(olmoe, moeforge, tmp_path, monkeypatch):
    seen, before = [], torch.get_num_threads()

    def noting(bundle, rows, threads, **options):
        seen.append((threads, torch.get_num_threads()))
        raise resources.PipelineError("Seen.")

    for module in (gating, calibration_passages):
        monkeypatch.setattr(module, "load_backend", noting)
    monkeypatch.setenv("MOEFORGE_CACHE", str(tmp_path / "cache"))
    moeforge(
        "build", olmoe.source, "--output", tmp_path / "b", "--target", "cpu", "--precision", "int4", "--threads", 3
    )
    moeforge("gate", olmoe.bundle, "--threads", 2)

    assert seen == [(3, 3), (2, 2)]
    assert torch.get_num_threads() == before
    assert "--threads must be 1 or more" in moeforge("gate", olmoe.bundle, "--threads", 0).stderr


def test_by_default_torch_keeps_to_a_containers_cpu_quota(monkeypatch):
    monkeypatch.setattr(host, "_cpu_quotas", lambda: [1])
    with threads.limited_threads(8), threads.limited_threads(None):
        assert torch.get_num_threads() == 1


@pytest.mark.skipif(sys.platform != "linux", reason="asks GNU's OpenMP")
def test_torchs_threads_do_not_spin_while_they_wait(tmp_path):
    command = [sys.executable, "-c", "from moeforge.pipeline.cli import main; main()", "gate", tmp_path]
    environment = {name: value for name, value in os.environ.items() if "OMP_" not in name}
    result = subprocess.run(command, env=environment | {"OMP_DISPLAY_ENV": "verbose"}, capture_output=True, check=False)
    assert re.findall(rb"GOMP_SPINCOUNT = '(\d+)'", result.stderr)[0] == b"0"
