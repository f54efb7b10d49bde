"""What building an engine can raise."""


class BuildError(ValueError):
    """A target or precision cannot be built here. The message names the cause and the cure."""
