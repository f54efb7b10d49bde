"""What reading a checkpoint can raise."""


class CheckpointError(ValueError):
    """A checkpoint is missing, damaged or unsupported. The message names the cause and the cure."""
