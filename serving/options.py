"""How a server is set up, wherever it listens."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from moeforge.serving.errors import ServeError

KEY_VARIABLE = "MOEFORGE_API_KEY"


@dataclass(frozen=True, kw_only=True)
class Options:
    api_key: str | None = field(default=None, repr=False)
    allowed_origins: Sequence[str] = ()
    max_queue: int = 64  # sequences beyond those that have a row
    max_body_bytes: int = 2 * 2**20
    reuse_prefix: bool = True
    share_prefixes: bool = False  # whether any client may reuse any part of another's prompt
    stream_interval: float = 0.04  # the least seconds between writes to a stream
    client_timeout: float = 30  # seconds for a client to send its body, or to take the next part of an answer

    def __post_init__(self) -> None:
        if self.api_key is not None and not re.fullmatch("[!-~]+", self.api_key):
            raise ServeError("The API key must be one or more printable ASCII characters, with no spaces.")
        for name, least in {"max_queue": 0, "max_body_bytes": 1, "stream_interval": 0}.items():
            if not (value := getattr(self, name)) >= least:
                raise ServeError(f"--{name.replace('_', '-')} must be {least} or more, not {value}.")
        for origin in self.allowed_origins:
            if not re.fullmatch(r"[a-z][a-z0-9+.-]*://[^/*\s]+", origin):
                raise ServeError(f'"{origin}" is not an origin. Give one such as http://localhost:3000, with no path.')
