"""program.json: a traced graph as a list of instructions for the kernels. Imports nothing heavy."""

from dataclasses import dataclass, field
from enum import IntEnum, auto

PROGRAM = "program.json"
CPU_KERNELS = "cpu-kernels"
LANES = 16  # outputs that a product computes at once, and positions in a page of the cache
NARROW_LIMIT = 32767 // 17  # of the codes of a 4-bit product's inputs


class Op(IntEnum):
    """Each comment lists the operands, the result first."""

    # These treat each token by itself.
    EMBED = auto()  # out, codes, scales
    PICK = auto()  # out, x: keeps the tokens whose logits are wanted
    COPY = auto()  # out, x
    ADD = auto()  # out, x, y
    MULTIPLY = auto()  # out, x, y: y may have a width of 1
    CLIP = auto()  # out, x
    SIGMOID = auto()  # out, x
    SWIGLU = auto()  # out, gate, up
    NORM = auto()  # out, x, gain: of each run as wide as the gain
    ROTATE = auto()  # out, x, cos, sin
    STORE_KEY = auto()  # cache, x
    STORE_VALUE = auto()  # cache, x
    DOT = auto()  # out, x, a small float32 matrix
    ROUTE = auto()  # shares, logits, chosen: writes `chosen` too
    MIX = auto()  # out, the chosen experts' outputs, shares
    ROUND = auto()  # out, x: as a product of these bits and blocks takes it
    # These work across tokens.
    PRODUCT = auto()  # out, rounded x, codes, scales, and for experts, chosen
    ATTEND = auto()  # out, query, keys, values


@dataclass(frozen=True)
class Buffer:
    """Working memory. Once its value has been read for the last time, another of the same shape takes it over."""

    row_bytes: int
    fan: int  # rows for each token: one, or one for each chosen expert


@dataclass(frozen=True)
class Operand:
    place: int | str  # the number of a buffer, or the name of a weight or a cache
    width: int
    offset: int = 0  # bytes into each row


@dataclass(frozen=True)
class Instruction:
    op: str  # the name of an Op
    operands: list[Operand]
    settings: dict[str, float] = field(default_factory=dict)  # fields of records.INSTRUCTION


@dataclass(frozen=True)
class Program:
    buffers: list[Buffer]
    instructions: list[Instruction]
    outputs: dict[str, Operand]
