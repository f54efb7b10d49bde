"""Hands a traced graph to its target's builder."""

import onnx_ir as ir

from moeforge.engines.cpu.build import build_cpu
from moeforge.engines.cuda.build import build_cuda
from moeforge.engines.job import Job
from moeforge.engines.tensorrt.build import compile_engines, write_graphs
from moeforge.runtime.manifest import Plan

BUILDERS = {"cpu": build_cpu, "cuda": build_cuda, "tensorrt-rtx": write_graphs, "tensorrt": write_graphs}


def lower_for_target(model: ir.Model, job: Job) -> Plan:
    """Lowers `model` in place, and writes its graphs and weights into the job's folder."""
    return BUILDERS[job.target.backend](model, job)


def lowering_key(job: Job) -> tuple[object, ...]:
    """Of one model's jobs, those with the same key write the same graphs and weights."""
    return BUILDERS[job.target.backend], job.precision, job.half


def compile_for_target(plan: Plan, job: Job) -> Plan:
    """Adds the files that depend on the very GPU."""
    return compile_engines(plan, job) if job.target.capability else plan
