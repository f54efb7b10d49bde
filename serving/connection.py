"""An HTTP connection that is reset when its client stops reading."""

import asyncio
import socket
import struct

from uvicorn.protocols.http.h11_impl import H11Protocol

NO_LINGER = struct.pack("ii", 1, 0)


def stall_guarded(seconds: float) -> type[H11Protocol]:
    """uvicorn closes a connection only after its last byte is sent, so a stalled one would also hold up a shutdown."""

    class Connection(H11Protocol):
        _deadline: asyncio.TimerHandle | None = None

        def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
            super().connection_made(transport)
            transport.set_write_buffer_limits(0)  # so that writing pauses for any unsent byte, even an answer's last

        def pause_writing(self) -> None:
            super().pause_writing()
            self._deadline = self.loop.call_later(seconds, self._reset)

        def resume_writing(self) -> None:
            super().resume_writing()
            self._cancel_deadline()

        def connection_lost(self, exc: Exception | None) -> None:
            super().connection_lost(exc)
            self._cancel_deadline()

        def _cancel_deadline(self) -> None:
            if self._deadline:
                self._deadline.cancel()

        def _reset(self) -> None:
            # Otherwise the kernel would keep the socket, and go on offering what it has buffered.
            self.transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, NO_LINGER)
            self.transport.abort()

    return Connection
