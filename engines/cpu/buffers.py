"""Lets a program's values take turns in a few buffers, which then stay in the processor's cache."""

from collections import defaultdict
from dataclasses import replace

from moeforge.runtime.cpu.program import Buffer, Op, Operand, Program


def share_buffers(program: Program) -> Program:
    """Only buffers of one shape are shared: a token's row then stays put, so threads may run ahead of each other."""
    last_use = {operand.place: at for at, each in enumerate(program.instructions) for operand in each.operands}
    picked_from = [each.operands[1] for each in program.instructions if each.op == Op.PICK.name]  # across rows
    for operand in (*program.outputs.values(), *picked_from):
        last_use[operand.place] = len(program.instructions)

    buffers: list[Buffer] = []
    numbers: dict[int, int] = {}
    free: dict[Buffer, list[int]] = defaultdict(list)

    def moved(operand: Operand) -> Operand:
        if isinstance(operand.place, str):
            return operand
        if operand.place not in numbers:
            shape = program.buffers[operand.place]
            if not free[shape]:
                free[shape].append(len(buffers))
                buffers.append(shape)
            numbers[operand.place] = free[shape].pop()
        return replace(operand, place=numbers[operand.place])

    instructions = []
    for at, instruction in enumerate(program.instructions):
        instructions.append(replace(instruction, operands=list(map(moved, instruction.operands))))
        for place in dict.fromkeys(operand.place for operand in instruction.operands):
            if isinstance(place, int) and last_use[place] == at:
                free[program.buffers[place]].append(numbers[place])
    return Program(buffers, instructions, {name: moved(operand) for name, operand in program.outputs.items()})
