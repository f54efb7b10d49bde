"""One request's connection, with bounds on what a client can make the server hold or wait for."""

import asyncio
import json
from collections.abc import Awaitable, Iterable, Mapping
from typing import Any

from fastapi import Request
from starlette.requests import ClientDisconnect
from starlette.types import Message, Receive, Scope, Send

from moeforge.serving.errors import ApiError
from moeforge.serving.options import Options

PART_BYTES = 2**16

to_json = json.JSONEncoder(separators=(",", ":")).encode  # ASCII, so no client takes a character for a line's end


class Exchange:
    """Raises `ClientDisconnect` when the client has left, or has stopped reading."""

    def __init__(self, scope: Scope, receive: Receive, send: Send, options: Options) -> None:
        self._request = Request(scope, receive)
        self._send = send
        self._options = options
        self._begun = False
        self._dropped = asyncio.get_running_loop().create_future()
        self.headers = self._request.headers

    async def body(self) -> bytes:
        most, seconds = self._options.max_body_bytes, self._options.client_timeout
        too_large = ApiError(413, f"The body is over {most} bytes. Send less, or raise the server's --max-body-bytes.")
        if int(self.headers.get("content-length", 0)) > most:
            raise too_large
        body = bytearray()
        try:
            async with asyncio.timeout(seconds):
                async for part in self._request.stream():
                    body += part
                    if len(body) > most:
                        raise too_large
        except TimeoutError:
            raise ApiError(408, f"The body did not arrive within {seconds:g} seconds. Send it again.") from None
        return bytes(body)

    def drop(self) -> None:
        """Makes `while_connected` act as if the client had left."""
        self._dropped.cancel()

    async def while_connected(self, work: Awaitable[None]) -> None:
        """Cancels `work` as soon as the client leaves. The body must have been read."""
        working, leaving = asyncio.ensure_future(work), asyncio.ensure_future(self._departure())
        try:
            await asyncio.wait((working, leaving, self._dropped), return_when=asyncio.FIRST_COMPLETED)
            if not working.done():
                raise ClientDisconnect
            working.result()
        finally:
            working.cancel()
            leaving.cancel()

    async def send_json(self, content: bytes, status: int = 200, headers: Mapping[str, str] | None = None) -> None:
        await self._begin(status, {"content-type": "application/json", "content-length": str(len(content))}, headers)
        await self._write(content, last=True)

    async def begin_events(self) -> None:
        unbuffered = {"cache-control": "no-cache", "x-accel-buffering": "no"}
        await self._begin(200, {"content-type": "text/event-stream; charset=utf-8"}, unbuffered)

    async def send_events(self, events: Iterable[Any]) -> None:
        """Takes no more of them than the client is ready for."""
        lines = bytearray()
        for event in events:
            lines += f"data: {to_json(event)}\n\n".encode()
            if len(lines) >= PART_BYTES:
                await self._write(bytes(lines), last=False)
                lines.clear()
        await self._write(bytes(lines), last=False)

    async def end_events(self) -> None:
        await self._write(b"data: [DONE]\n\n", last=True)

    async def send_error(self, error: ApiError) -> None:
        if self._begun:
            await self.send_events([error.body])
            await self.end_events()
        else:
            await self.send_json(to_json(error.body).encode(), error.status, error.headers)

    async def _departure(self) -> None:
        while (await self._request.receive())["type"] != "http.disconnect":
            pass

    async def _begin(self, status: int, headers: dict[str, str], more: Mapping[str, str] | None) -> None:
        self._begun = True
        raw = [(name.lower().encode(), value.encode()) for name, value in {**headers, **(more or {})}.items()]
        await self._deliver({"type": "http.response.start", "status": status, "headers": raw})

    async def _write(self, content: bytes, last: bool) -> None:
        """In parts, since the HTTP server would buffer any amount that it is handed at once."""
        for start in range(0, len(content), PART_BYTES):
            more = not last or start + PART_BYTES < len(content)
            part = content[start : start + PART_BYTES]
            await self._deliver({"type": "http.response.body", "body": part, "more_body": more})

    async def _deliver(self, message: Message) -> None:
        try:
            async with asyncio.timeout(self._options.client_timeout):
                await self._send(message)
        except OSError:  # which a TimeoutError is too
            raise ClientDisconnect from None
