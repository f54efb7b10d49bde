"""What a gate can raise before it reaches a verdict."""


class GateInputError(ValueError):
    """A text, budget, baseline or reference cannot be used. The message names the cause and the cure."""
