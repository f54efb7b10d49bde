"""Hands a traced graph to its target's builder."""

from pkgutil import resolve_name

import onnx_ir as ir

from moeforge.engines.job import Job
from moeforge.engines.tensorrt.build import compile_engines
from moeforge.runtime.manifest import Plan

# By name, so that a target needs only its own libraries.
BUILDERS = {
    "cpu": "moeforge.engines.cpu.build:build_cpu",
    "cuda": "moeforge.engines.cuda.build:build_cuda",
    "tensorrt-rtx": "moeforge.engines.tensorrt.build:write_graphs",
    "tensorrt": "moeforge.engines.tensorrt.build:write_graphs",
    "triton": "moeforge.engines.triton_build:build_triton",
}


def lower_for_target(model: ir.Model, job: Job) -> Plan:
    """Lowers `model` in place, and writes its graphs and weights into the job's folder."""
    plan: Plan = resolve_name(BUILDERS[job.target.backend])(model, job)
    return plan


def lowering_key(job: Job) -> tuple[object, ...]:
    """Of one model's jobs, those with the same key write the same graphs and weights."""
    return BUILDERS[job.target.backend], job.precision, job.half


def compile_for_target(plan: Plan, job: Job) -> Plan:
    """Adds the files that depend on the very GPU."""
    return compile_engines(plan, job) if job.target.capability else plan
