"""What the runtime can raise. Each message names the cause and the cure."""


class BundleError(ValueError):
    """A bundle is missing or damaged, or cannot run on this machine."""


class RequestError(ValueError):
    """A prompt or a generation setting is invalid."""


class ContextError(RequestError):
    """A prompt does not fit the bundle's context."""
