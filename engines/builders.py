"""Hands a traced graph to its target's builder."""

import onnx_ir as ir

from moeforge.engines.cpu.build import build_cpu
from moeforge.engines.job import Job
from moeforge.engines.tensorrt.build import build_tensorrt
from moeforge.runtime.manifest import Plan

BUILDERS = {"cpu": build_cpu, "tensorrt-rtx": build_tensorrt}


def build_engine(model: ir.Model, job: Job) -> Plan:
    """Lowers `model` in place, and writes the result into the job's folder."""
    return BUILDERS[job.target.backend](model, job)
