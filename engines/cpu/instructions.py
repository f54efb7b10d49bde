"""Turns each node of the traced graph into instructions for the CPU kernels."""

import math
from collections.abc import Callable
from dataclasses import replace

import onnx_ir as ir

from moeforge.engines.cpu.panels import in_panels
from moeforge.engines.graph_edits import embedding_lookup, inputs, lazy_weight, made_by, nodes, producer, width
from moeforge.runtime.cpu.program import LANES, Buffer, Instruction, Op, Operand, Program

LINE_BYTES = 64  # rows start on cache lines, so that no two threads write to one

# The bits and the block of a matrix.
Formats = Callable[[ir.Value], tuple[int, int]]


def write_program(model: ir.Model, formats: Formats) -> tuple[Program, dict[str, ir.TensorProtocol]]:
    """Gives each value a buffer of its own. Also returns the weights that the program names."""
    directions = model.graph.initializers["probe_directions"]
    for probe in directions.consumers():  # traced last, they would keep every layer's residual alive
        producer(inputs(probe)[0]).append(probe)

    writer = _Writer(formats)
    lookup = embedding_lookup(model)
    writer.values[lookup.outputs[0]] = writer.embed(inputs(lookup)[0])
    *_, last_attention = nodes(model, "CachedAttention")
    to_come = set(model.graph)
    for node in model.graph:
        to_come.remove(node)
        if node.op_type != "Shape" and any(value in writer.values for value in node.inputs):  # the rest count and index
            results = writer.translate(node)
            writer.values.update(zip(node.outputs, results if isinstance(results, list) else [results], strict=True))
        if node is last_attention:  # from here on no token looks at another, so only those with logits matter
            writer.pick([value for value in writer.values if value and not to_come.isdisjoint(value.consumers())])
    outputs = {str(value.name): writer.values[value] for value in model.graph.outputs}
    returned = {name: operand for name, operand in outputs.items() if isinstance(operand.place, int)}
    return Program(writer.buffers, writer.instructions, returned), writer.weights


class _Writer:
    """Every value is a row of floats for each token, so a reshape changes nothing."""

    def __init__(self, formats: Formats) -> None:
        self._formats = formats
        self.buffers: list[Buffer] = []
        self.instructions: list[Instruction] = []
        self.weights: dict[str, ir.TensorProtocol] = {}
        self.values: dict[ir.Value | None, Operand] = {}

    def embed(self, table: ir.Value) -> Operand:
        stored, settings = self._matrix(table)
        return self._emit(Op.EMBED, width(table), *stored, **settings)

    def pick(self, live: list[ir.Value]) -> None:
        for value in live:
            self.values[value] = self._emit(Op.PICK, self.values[value].width, self.values[value])

    def translate(self, node: ir.Node) -> Operand | list[Operand]:
        given, settings = inputs(node), {name: attribute.value for name, attribute in node.attributes.items()}
        x = next(self.values[value] for value in given if value in self.values)
        match node.op_type:
            case "Reshape" | "Identity" | "Gather":  # the positions that it gathers have been picked
                return x
            case "Split":
                return _split(x, [width(part) for part in node.outputs])
            case "Concat":
                parts = [self.values[value] for value in given]
                whole = self._buffer(sum(part.width for part in parts))
                for place, part in zip(_split(whole, [part.width for part in parts]), parts, strict=True):
                    self._write(Op.COPY, place, part)
                return whole
            case "Add" | "Mul":
                wide, narrow = sorted(map(self._operand, given), key=lambda operand: -operand.width)
                return self._emit(Op.ADD if node.op_type == "Add" else Op.MULTIPLY, wide.width, wide, narrow)
            case "Clip":
                return self._emit(Op.CLIP, x.width, x, limit=_constant(given[2]).numpy().item())
            case "Sigmoid":
                return self._emit(Op.SIGMOID, x.width, x)
            case "RMSNormalization":
                return self._emit(Op.NORM, x.width, x, self._operand(given[1]), epsilon=settings["epsilon"])
            case "RotaryEmbedding":
                cos, sin = map(self._operand, given[1:3])
                return self._emit(Op.ROTATE, x.width, x, cos, sin, head_size=x.width // settings["num_heads"])
            case "KVCacheUpdate":
                cache = Operand(str(given[0].name), x.width)
                op = Op.STORE_KEY if str(cache.place).startswith("key") else Op.STORE_VALUE
                return self._write(op, cache, x, head_size=width(given[0]))
            case "CachedAttention":
                keys, values = self.values[given[1]], self.values[given[2]]
                return self._emit(Op.ATTEND, x.width, x, keys, values, head_size=width(given[1]), **settings)
            case "MatMul" if made_by(given[1], "Transpose"):
                return self._product(x, inputs(producer(given[1]))[0])
            case "MatMul":
                directions = self._weight(f"{given[1].name}.T", ir.tensor(_constant(given[1]).numpy().T.copy()))
                return self._emit(Op.DOT, width(given[1]), x, directions)
            case "Gemm":  # a router, whose rounding would change which experts run
                return self._emit(Op.DOT, width(node.outputs[0]), x, self._operand(given[1]))
            case "TopKRoute":
                chosen = self._buffer(settings["top_k"])
                return [self._emit(Op.ROUTE, chosen.width, x, chosen, renormalize=settings["renormalize"]), chosen]
            case "Experts":
                shares, chosen = self.values[given[1]], self.values[given[2]]
                gate, up = _split(self._product(x, given[3], chosen), [width(given[4])] * 2)
                hidden = self._write(Op.SWIGLU, self._buffer(gate.width, fan=chosen.width), gate, up)
                return self._emit(Op.MIX, x.width, self._product(hidden, given[4], chosen), shares)
        raise NotImplementedError(f"The CPU kernels have no {node.op_type}.")

    def _product(self, x: Operand, matrix: ir.Value, *chosen: Operand) -> Operand:
        *experts, rows, _ = lazy_weight(matrix).shape.numpy()
        stored, settings = self._matrix(matrix)
        row_bytes = 2 * x.width + 4 * (1 + x.width // settings["block"])
        rounded = self._write(Op.ROUND, self._buffer(x.width, self.buffers[int(x.place)].fan, row_bytes), x, **settings)
        out = self._buffer(rows, fan=chosen[0].width if chosen else 1)
        return self._write(Op.PRODUCT, out, rounded, *stored, *chosen, experts=math.prod(experts), **settings)

    def _matrix(self, matrix: ir.Value) -> tuple[list[Operand], dict[str, int]]:
        bits, block = self._formats(matrix)
        parts = in_panels(str(matrix.name), lazy_weight(matrix, bits), bits, block)
        return [self._weight(name, part) for name, part in parts.items()], {"bits": bits, "block": block}

    def _operand(self, value: ir.Value) -> Operand:
        return self.values.get(value) or self._weight(str(value.name), _constant(value))

    def _weight(self, name: str, tensor: ir.TensorProtocol) -> Operand:
        self.weights[name] = tensor
        return Operand(name, tensor.size)

    def _buffer(self, floats: int, fan: int = 1, row_bytes: int | None = None) -> Operand:
        needed = row_bytes or 4 * LANES * math.ceil(floats / LANES)  # a product writes whole panels
        self.buffers.append(Buffer(LINE_BYTES * math.ceil(needed / LINE_BYTES), fan))
        return Operand(len(self.buffers) - 1, floats)

    def _emit(self, op: Op, floats: int, *operands: Operand, **settings: float) -> Operand:
        return self._write(op, self._buffer(floats), *operands, **settings)

    def _write(self, op: Op, out: Operand, *operands: Operand, **settings: float) -> Operand:
        self.instructions.append(Instruction(op.name, [out, *operands], settings))
        return out


def _split(whole: Operand, widths: list[int]) -> list[Operand]:
    return [replace(whole, width=size, offset=whole.offset + 4 * sum(widths[:at])) for at, size in enumerate(widths)]


def _constant(value: ir.Value) -> ir.TensorProtocol:
    tensor = ir.convenience.get_const_tensor(value)
    assert tensor is not None, f"{value.name} is not a constant"
    return tensor
