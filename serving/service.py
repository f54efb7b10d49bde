"""The life of a completion or chat request: admit, prepare, generate, answer."""

import asyncio
import contextlib
import logging
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from moeforge.runtime.engine import Engine
from moeforge.runtime.errors import ContextError, RequestError
from moeforge.serving.access import check_access
from moeforge.serving.admission import Admissions
from moeforge.serving.bodies import Body
from moeforge.serving.choices import Choice
from moeforge.serving.errors import ApiError
from moeforge.serving.exchange import Exchange, to_json
from moeforge.serving.metrics import Metrics
from moeforge.serving.options import Options
from moeforge.serving.replies import Reply
from moeforge.serving.worker import Job, Worker

CLIENT_LEFT = 499  # as nginx logs it
TEXT_THREADS = 4

AnyBody = TypeVar("AnyBody", bound=Body)
log = logging.getLogger(__name__)


class Service:
    """What the endpoints of one server share."""

    def __init__(self, engine: Engine, options: Options) -> None:
        self.engine = engine
        self.options = options
        self.model = Path(os.path.abspath(engine.bundle.folder)).name  # noqa: PTH100 - a link keeps its own name
        self.metrics = Metrics()
        self.worker = Worker(engine, self.metrics, options.stream_interval)
        self.text_threads = ThreadPoolExecutor(TEXT_THREADS, "moeforge-text")
        self.admissions = Admissions(engine.rows + options.max_queue)
        self.metrics.rows.set(engine.rows)
        self.metrics.rows_in_use.set_function(lambda: engine.rows_in_use)
        self.metrics.open_sequences.set_function(lambda: self.admissions.open_sequences)

    def expect_model(self, name: str | None) -> None:
        if name not in (None, self.model):
            message = f'This server has one model, "{self.model}". Ask for that one.'
            raise ApiError(404, message, code="model_not_found", param="model")


@dataclass(frozen=True)
class Endpoint(Generic[AnyBody]):
    """Plain ASGI, since a framework's response would not notice a client that leaves before its answer begins."""

    service: Service
    body_type: type[AnyBody]
    plan: Callable[[AnyBody], list[Choice]]
    reply_type: type[Reply]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        arrived, status = time.monotonic(), CLIENT_LEFT
        exchange = Exchange(scope, receive, send, self.service.options)
        with contextlib.suppress(ClientDisconnect):
            try:
                await self._answer(exchange, arrived)
                status = 200
            except ClientDisconnect:
                raise
            except Exception as error:
                refusal = _as_api_error(error)
                status = refusal.status
                await exchange.send_error(refusal)
        seconds = time.monotonic() - arrived
        self.service.metrics.requests.labels(status).inc()
        self.service.metrics.duration.observe(seconds)
        log.info("%s %d in %.3f s", self.reply_type.WHOLE, status, seconds)

    async def _answer(self, exchange: Exchange, arrived: float) -> None:
        service = self.service
        check_access(exchange.headers, service.options)
        body = self.body_type.parse(await exchange.body())
        service.expect_model(body.model)
        with service.admissions.admitted(body.choices, exchange.drop) as admission:
            choices = await asyncio.wrap_future(service.text_threads.submit(self.plan, body))
            reply = self.reply_type(service.model, body, choices, service.engine.tokenizer)
            job = Job([choice.generation for choice in choices], body.stream, arrived)
            admission.generations = job.generations
            with service.worker.running(job):
                await exchange.while_connected((self._stream if body.stream else self._send)(exchange, job, reply))

    async def _send(self, exchange: Exchange, job: Job, reply: Reply) -> None:
        await job.news()
        content = self.service.text_threads.submit(lambda: to_json(reply.whole()).encode())
        await exchange.send_json(await asyncio.wrap_future(content))

    async def _stream(self, exchange: Exchange, job: Job, reply: Reply) -> None:
        await exchange.begin_events()
        while not reply.ended:
            await job.news()
            await exchange.send_events(reply.chunks())
        await exchange.end_events()


def _as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, RequestError):
        return ApiError(400, str(error), code="context_length_exceeded" if isinstance(error, ContextError) else None)
    log.error("A request failed.", exc_info=error)
    return ApiError(500, "The server failed on this request. Its log has the cause.")
