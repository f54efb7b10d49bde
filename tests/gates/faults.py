"""Faults to plant in a real build. Each patches one step of it; the reference is left alone."""

import json
from dataclasses import replace

import numpy as np

from moeforge.engines.cpu import build as cpu_build
from moeforge.export.spec import Rope
from moeforge.pipeline import traced
from moeforge.runtime.cpu.backend import KernelBackend
from moeforge.runtime.cpu_backend import CpuBackend
from moeforge.runtime.rows import Rows
from moeforge.runtime.weight_file import WEIGHT_INDEX, WEIGHTS
from tests.tiny_models import SIZES

LAYER = 1
BACKENDS = (CpuBackend, KernelBackend)
LAST_POSITION = SIZES["max_position_embeddings"] - 1


def in_spec(change):
    """The decoder is traced from a changed spec."""

    def plant(patch):
        trace = traced.trace

        def faulty_trace(checkpoint, context):
            architecture = replace(checkpoint.architecture, spec=change(checkpoint.architecture.spec))
            tensors = checkpoint.tensors
            if not architecture.spec.qk_norm:
                tensors = {name: tensor for name, tensor in tensors.items() if name.split(".")[-2][1:] != "_norm"}
            return trace(replace(checkpoint, architecture=architecture, tensors=tensors), context)

        patch.setattr(traced, "trace", faulty_trace)

    return plant


def in_layers(change):
    return in_spec(lambda spec: replace(spec, layers=tuple(map(change, spec.layers))))


def in_experts(change):
    return in_layers(lambda layer: replace(layer, mlp=change(layer.mlp)))


def in_weights(change):
    """`change` edits one layer's stored expert tensors, each [experts, rows or panels, ...]."""

    def plant(patch):
        store = cpu_build.store_weights

        def faulty_store(model, job, **options):
            store(model, job, **options)
            types = {"FLOAT": np.float32, "INT16": np.int16, "BFLOAT16": np.uint16}
            change(
                {
                    name: np.memmap(job.folder / WEIGHTS, types[at["dtype"]], "r+", at["offset"], tuple(at["shape"]))
                    for name, at in json.loads((job.folder / WEIGHT_INDEX).read_text()).items()
                    if name.startswith(f"layers.{LAYER}.mlp.experts")
                }
            )

        patch.setattr(cpu_build, "store_weights", faulty_store)

    return plant


def swap_two_experts(tensors):
    for tensor in tensors.values():
        tensor[[2, 5]] = tensor[[5, 2]]


def swap_gate_and_up(tensors):
    for name, tensor in tensors.items():
        if "gate_up" in name and "interleaved" in name:
            tensor[:, 0::2], tensor[:, 1::2] = tensor[:, 1::2].copy(), tensor[:, 0::2].copy()
        elif "gate_up" in name:
            tensor[:] = np.roll(tensor, tensor.shape[1] // 2, axis=1)


def double_one_scale(tensors):
    """In float32, the 32 weights that a scale would cover."""
    down = f"layers.{LAYER}.mlp.experts.down_proj"
    if down in tensors:
        tensors[down][3, 7, :32] *= 2
    else:
        tensors[f"{down}.panels.scales"][3, 0, 7] += 1 << 7  # the lowest bit of a bfloat16's exponent


def tenfold_rope_base(spec):
    pairs = len(spec.rope.frequencies)
    frequencies = tuple(frequency * 10 ** (-pair / pairs) for pair, frequency in enumerate(spec.rope.frequencies))
    return replace(spec, rope=Rope(frequencies, spec.rope.amplitude))


def decode_one_position_late(patch):
    def late(run):
        def faulty_run(self, step):
            delay = (step.input_ids.shape[1] == 1) & (step.past_lengths < LAST_POSITION)
            return run(self, replace(step, past_lengths=step.past_lengths + delay))

        return faulty_run

    for backend in BACKENDS:
        patch.setattr(backend, "run", late(backend.run))


def leave_a_cache_row_stale(patch):
    for backend in BACKENDS:
        patch.setattr(backend, "move_row", lambda *_: None)
        patch.setattr(backend, "clear_row", lambda *_: None)


def swap_two_tokens(patch):
    write = traced._write_tokenizer

    def faulty_write(tokenizer, folder):
        special_tokens = write(tokenizer, folder)
        content = json.loads((folder / "tokenizer.json").read_bytes())
        ids = content["model"]["vocab"]
        ids["x"], ids["z"] = ids["z"], ids["x"]
        (folder / "tokenizer.json").write_text(json.dumps(content))
        return special_tokens

    patch.setattr(traced, "_write_tokenizer", faulty_write)


# By name: the family to plant it in, how, the check that must fail, and words that it must use.
FAULTS = {
    "two experts swapped": ("granitemoe", in_weights(swap_two_experts), "weights", ["layers.1.", "expert 2"]),
    "gate and up swapped": ("granitemoe", in_weights(swap_gate_and_up), "weights", ["layers.1.", "gate_up_proj"]),
    "one wrong scale": ("granitemoe", in_weights(double_one_scale), "weights", ["layers.1.", "expert 3"]),
    "renormalisation flipped": (
        "granitemoe",
        in_experts(lambda mlp: replace(mlp, renormalize=not mlp.renormalize)),
        "arithmetic",
        ["the experts of layer 0"],
    ),
    "one expert too few": (
        "granitemoe",
        in_experts(lambda mlp: replace(mlp, top_k=mlp.top_k - 1)),
        "arithmetic",
        ["the experts of layer 0"],
    ),
    "wrong rope base": ("granitemoe", in_spec(tenfold_rope_base), "arithmetic", ["the attention of layer 0"]),
    "decode one position late": ("granitemoe", decode_one_position_late, "arithmetic", ["attention", "in decode"]),
    "stale cache row": ("granitemoe", leave_a_cache_row_stale, "arithmetic", ["attention", "in decode"]),
    "multiplier dropped": (
        "granitemoe",
        in_spec(lambda spec: replace(spec, logit_multiplier=1.0)),
        "arithmetic",
        ["the head"],
    ),
    "wrong tokenizer": ("granitemoe", swap_two_tokens, "tokenizer", ["other ids"]),
    "window ignored": (
        "ministral",
        in_layers(lambda layer: replace(layer, window=None)),
        "arithmetic",
        ["the attention of layer 1"],
    ),
    "q/k norm dropped": (
        "olmoe",
        in_spec(lambda spec: replace(spec, qk_norm=None)),
        "arithmetic",
        ["the attention of layer 0"],
    ),
}


def in_plain_steps(is_wrong):
    """Steps that return only the last logits give wrong ones for the rows that `is_wrong` picks."""

    def plant(patch, backend):
        def faulty_run(self, step, run=backend.run):
            outputs = run(self, step)
            if not step.detailed:
                wrong = np.broadcast_to(is_wrong(step), len(step.input_ids))
                outputs["logits"][wrong] = np.roll(outputs["logits"][wrong], 1, axis=-1)
            return outputs

        patch.setattr(backend, "run", faulty_run)

    return plant


def copy_no_prefix(patch, backend):
    """Only the copy of a shared opening, not the moving of a whole row."""

    def faulty_seat(self, request, seat=Rows.seat):
        with patch.context() as meanwhile:
            meanwhile.setattr(backend, "move_row", lambda *_: None)
            seat(self, request)

    patch.setattr(Rows, "seat", faulty_seat)


# By name: how to plant it in a class of backend, and words that its report must use.
GENERATION_FAULTS = {
    "a prompt's last logits": (in_plain_steps(lambda step: step.input_ids.shape[1] > 1), "the first token on 9 rows"),
    "the ninth row": (in_plain_steps(lambda step: np.arange(len(step.input_ids)) == 8), "on 9 rows"),
    "a reused prefix": (copy_no_prefix, "after a reused prefix"),
    "decode near the end": (in_plain_steps(lambda step: step.past_lengths > 626), "up to position 640"),
}
